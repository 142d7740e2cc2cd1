"""A corpus with options: markers in the options themselves, then all that picks the right one without them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.judging import judge_all
from labelprobe.scanning.mending import Mend, strip
from labelprobe.scanning.options import OptionRows
from labelprobe.scanning.result import ScanFinding
from labelprobe.scanning.searching import Survey, search
from labelprobe.scanning.tokens import Ints, Tokens
from labelprobe.scanning.trials import SAMPLE, Trial, once_each, sample_of


def option_findings(
    corpus: Corpus, splits: Mapping[str, Ints], part: str, rows: Ints, risk: float
) -> list[ScanFinding]:
    """`splits` has the labelled rows of each, and `rows` the distinct ones of the split `part`."""
    if not corpus.options:
        return []
    checks, size, places = OptionRows(corpus, rows, part, risk), len(corpus), np.arange(len(corpus.options))[:, None]
    gold = np.where((checks.gold >= 0) & checks.offered.T, places == checks.gold, -1).ravel()

    def cells_of(own: Ints) -> Ints:
        cells = (places * size + own).ravel()
        return cells[gold[cells] >= 0]

    cells = pa.concat_arrays([corpus.columns[name] for name in corpus.options])
    sample = sample_of(rows, np.zeros(size, dtype=int), cells.nbytes / size, 2 * SAMPLE // len(places))
    trial = Trial(
        corpus=corpus,
        column=checks.columns,
        cells=cells,
        targets=gold,
        names=("rejected", "chosen") if corpus.paired else ("wrong", "right"),
        splits={name: cells_of(own) for name, own in splits.items()},
        part=part,
        judged=cells_of(rows),
        sample=cells_of(sample),
        risk=risk,
        weight=1 - 1 / max(len(places), 2),
        rows=np.tile(np.arange(size), len(places)),
    )
    # Sets reuse their wrong options. The search counts each once; guessing by the words alone may use that.
    same = cells.dictionary_encode().indices.to_numpy()
    once = replace(trial, judged=once_each(trial.judged, same, gold), sample=once_each(trial.sample, same, gold))
    sightings = search(Survey(once.texts(once.sample), 2), once.labels_of(once.sample))[0]
    markers = judge_all(once, [each for each in sightings if each.candidate.marker.removable])
    # A sentence added to the wrong options also makes them longer.
    if handles := [found.handle for found in markers if found.handle and found.reliability >= 0.3]:
        checks = OptionRows(Mend(tuple(handles)).apply(corpus), rows, part, risk)
    words = Tokens([strip(handles, text) for text in trial.texts(trial.sample)])
    echoes = [checks.echo(column) for column in corpus.columns if column not in corpus.options]
    return markers + [found for found in (*checks.order(), *echoes, checks.alone(trial, words)) if found]
