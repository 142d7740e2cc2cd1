"""Where a figure's text is really drawn."""

from itertools import combinations
from unittest import mock

from matplotlib.text import Text


def text_faults(figure):
    """The texts that leave the figure, and the pairs that overlap by more than a pixel."""
    drawn, draw = {}, Text.draw

    def recording(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            inside = figure.bbox.padded(1)
            box = text.get_window_extent(renderer).padded(-0.5)
            drawn[text] = box, inside.contains(*box.min) and inside.contains(*box.max)

    with mock.patch.object(Text, "draw", recording):
        figure.png()
    assert drawn
    clipped = [text.get_text() for text, (_, whole) in drawn.items() if not whole]
    pairs = combinations([(text.get_text(), tuple(box.extents)) for text, (box, _) in drawn.items()], 2)
    return clipped + [
        (one, two) for (one, a), (two, b) in pairs if a[0] < b[2] > b[0] < a[2] and a[1] < b[3] > b[1] < a[3]
    ]
