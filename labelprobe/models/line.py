"""A batch without padding: its rows as one line of tokens, in which what they share stands once."""

from collections import defaultdict
from collections.abc import Sequence

from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.rows import Row

Level = dict[tuple[range, ...], list[range]]


class Line:
    """Rows form a tree by their chunks, in which a chunk attends to itself and to the chunks above it.

    Each of `levels` has the places of its chunks, under those of their ancestors. `longest` is the longest row.
    """

    def __init__(self, rows: Sequence[Row], first_position: int) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.types: list[int] = []
        self.reads: list[int] = []
        placed: dict[tuple[tuple[range, ...], Ids], range] = {}
        levels: dict[int, Level] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            path: tuple[range, ...] = ()
            for depth, chunk in enumerate(row.chunks):
                shareable = depth < len(row.chunks) - 1
                if not chunk:
                    continue
                span = placed.get((path, chunk)) if shareable else None
                if span is None:
                    span = range(len(self.ids), len(self.ids) + len(chunk))
                    before = first_position + sum(map(len, path))
                    self.ids += chunk
                    self.positions += range(before, before + len(chunk))
                    self.types += row.types[before - first_position :][: len(chunk)]
                    levels[depth][path].append(span)
                    if shareable:
                        placed[path, chunk] = span
                path += (span,)
            places = [place for span in path for place in span]
            self.reads += [places[position] for position in row.reads]
        self.levels = list(levels.values())
        self.longest = max(self.positions) - first_position + 1
