"""What any result is shown with: templates, tables and marked text. Nothing here loads Matplotlib."""
