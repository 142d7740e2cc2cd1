"""The Python twins of the commands."""
