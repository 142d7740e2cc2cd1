"""Plan runs, carry them out, and read them back."""
