"""Runs on disk: a versioned format, written atomically."""
