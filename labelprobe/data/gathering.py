"""Moved."""

from labelprobe.data.reader import answer_spans as answer_spans
