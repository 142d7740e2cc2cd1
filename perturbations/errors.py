"""The error for anything a user can put right, and help with its messages."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad data, settings or wording. The message names the cause and the way out."""


def listing(items: Iterable[object], most: int = 12) -> str:
    """Quote items for a message, keeping it short however many or long they are."""
    texts = [str(item) for item in items]
    shown = ", ".join(f'"{text[:57]}..."' if len(text) > 60 else f'"{text}"' for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"
