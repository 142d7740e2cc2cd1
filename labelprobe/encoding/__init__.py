"""Layouts to tokens with roles and read positions, and the verdict on them. Needs no weights."""
