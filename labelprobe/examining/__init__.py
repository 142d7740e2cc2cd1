"""A model that was trained elsewhere: how it is served, whether it leans on a marker, and its repair."""
