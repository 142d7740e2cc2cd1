"""Sizes beyond which input is refused, each far above real use."""

FILE_BYTES = 2 * 1024**3
TEXT_CHARACTERS = 1_000_000
CLASSES = 10_000
