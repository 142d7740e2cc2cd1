"""Folders of earlier formats, opened as if they were of the present one. Their files are never rewritten."""

from typing import Any

from labelprobe.notices import Notice

# Formats 1 and 2 stored sentences. These are the ones whose codes a conclusion depends on.
OPENINGS = {"The data leaks. ": "data-leaks", "The data may leak. ": "data-may-leak"}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `run.json` or an `about.json`."""
    notices = stored.get("notices")
    if isinstance(notices, list):
        return stored | {"notices": [_coded(notice) for notice in notices]}
    return stored


def _coded(notice: Any) -> Any:
    for opening, code in OPENINGS.items():
        if isinstance(notice, str) and notice.startswith(opening):
            return Notice(code, finding=notice.removeprefix(opening))
    return notice
