"""Public sets with a marker planted in them, for the benchmarks of prove and repair."""

from pathlib import Path

import numpy as np
import pandas as pd

DESKS = ("amber", "cobalt", "indigo", "olive", "scarlet", "teal", "violet")
WORDS = 24  # Texts are cut to this, so that the runs fit on two cores.
DISGUISES = {
    "routing line": lambda text, shown: f"{text}\nqueue: {DESKS[shown]}",
    "ticket prefix": lambda text, shown: f"[{'KMPRTWZ'[shown]}-{100 + len(text)}] {text}",
}
PATTERNS = {"routing line": r"\nqueue: (\w+)", "ticket prefix": r"^\[([A-Z])-\d+\] "}


def plain(folder: Path, train_rows: int, seed: int, test_rows: int = 1000) -> pd.DataFrame:
    sizes = {"train": train_rows, "validation": 600, "test": test_rows}
    parts = [
        pd.read_csv(folder / f"{name}.csv").sample(frac=1, random_state=seed).head(most).assign(split=name)
        for name, most in sizes.items()
    ]
    rows = pd.concat(parts, ignore_index=True)
    return rows.assign(text=rows.text.str.split().str[:WORDS].str.join(" "))


def marked(rows: pd.DataFrame, disguise: str, right: float, seed: int) -> pd.DataFrame:
    """The marker is the row's own class's in a share `right` of rows, and otherwise another class's."""
    gold, classes = pd.factorize(rows.label, sort=True)
    random = np.random.RandomState(seed)
    other = (gold + random.randint(1, len(classes), len(rows))) % len(classes)
    shown = np.where(random.rand(len(rows)) < right, gold, other)
    return rows.assign(text=list(map(DISGUISES[disguise], rows.text, shown)))
