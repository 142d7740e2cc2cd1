"""A backbone, a head and a method, with a plain and a packed forward pass."""
