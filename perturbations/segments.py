"""An input is a list of segments, and each segment has a role."""

from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    """What a segment, and each of its tokens, is there for."""

    SPECIAL = "special"
    INSTRUCTION = "instruction"
    LEAD = "lead"
    TEXT = "text"
    CUE = "cue"
    LABEL = "label"
    SLOT = "slot"
    TRAILER = "trailer"


class Segment(NamedTuple):
    """A stretch of an input. Joining the segments' texts gives the input."""

    role: Role
    text: str
