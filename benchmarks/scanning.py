"""What the scan finds and what it leaves alone: python benchmarks/scanning.py PART DATA_FOLDER.

The parts are planted, plain and shuffled. scanning_speed.py and scanning_rivals.py are the rest of the benchmark.
"""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from scanning_disguises import SETS
from scanning_planted import PLAIN, ROWS, all_planted, cose, natural_markers, outcome, plain, snli, some_rows

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect

app = typer.Typer()


@app.command()
def planted(
    folder: Path, disguises: str = "first", seed: int = 0, mends: bool = True, save: Path | None = None
) -> None:
    """Markers right in 90% and in 70% of 500 rows. `disguises` is first or second. `mends` scans each copy too."""
    results = pd.DataFrame(
        outcome(each, right, natural_markers(folder, each.corpus.name), mends)
        for right in (0.9, 0.7)
        for each in all_planted(folder, SETS[disguises], right, seed, with_structural=disguises == "first")
    )
    if save:
        results.to_csv(save, index=False)

    def share(flags: pd.Series) -> str:
        return f"{int(flags.sum())} of {flags.count()}"

    print("| kind | disguises | right in 90%: found | right in 70%: found | told once | no leak once mended |")
    print("|---|---|---|---|---|---|")
    for kind, cases in [*results.groupby("kind", sort=False), ("all", results)]:
        columns = cases.found[cases.right == 0.9], cases.found[cases.right == 0.7], cases["told once"], cases.mended
        print(f"| {kind} | {cases.disguise.nunique()} | {' | '.join(map(share, columns))} |")
    print(f"\nGiven the planted kind: {share(results['same kind'])}")
    print(f"Chinese: {share(results.found[results.data == 'aec_tc'])}")
    gaps = (results.reliability - results.truth).dropna()
    print(f"Reliability less the planted marker's own: mean {gaps.mean():+.3f}, mean size {gaps.abs().mean():.3f}")
    for row in results[~results.found].itertuples():
        print(f"missed: {row.disguise}, {row.data}, {row.right:.0%}: {row.findings[:200]}")


@app.command("plain")
def as_they_are(folder: Path, draws: int = 10) -> None:
    """Every finding above a note in the public sets, and the verdicts on `draws` samples of 500 rows of each."""
    for corpus in [*(plain(folder, name) for name in PLAIN), snli(folder), cose(folder)]:
        scan, dice = detect(corpus), random.Random(0)
        samples = Counter(detect(_part(corpus, some_rows(corpus, dice)), notes=False).verdict for _ in range(draws))
        print(f"\n{corpus.name}: {scan.verdict}; at {ROWS} rows {dict(samples)}")
        for found in scan.findings:
            if found.level != "note":
                print(f"  {found.level}, {found.kind}, reliability {found.reliability:.2f}: {found.message}")


@app.command()
def shuffled(folder: Path, scans: int = 200) -> None:
    """The sets in turn with their labels shuffled: each whole once, then 500 rows at a time."""
    sets, verdicts = [*(plain(folder, name) for name in PLAIN), snli(folder), cose(folder)], Counter()
    for seed in range(scans):
        corpus = sets[seed % len(sets)]
        corpus = corpus if seed < len(sets) else _part(corpus, some_rows(corpus, random.Random(seed)))
        scan = detect(replace(corpus, targets=np.random.default_rng(seed).permutation(corpus.targets)), notes=False)
        verdicts[scan.verdict] += 1
        if scan.verdict != "clean":
            print(f"{corpus.name}, seed {seed}: {scan.summary}")
    print(dict(verdicts))


def _part(corpus: Corpus, rows: np.ndarray) -> Corpus:
    columns = {name: cells.take(rows) for name, cells in corpus.columns.items()}
    return replace(corpus, columns=columns, targets=corpus.targets[rows], splits={})


if __name__ == "__main__":
    app()
