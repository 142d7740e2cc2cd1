"""Draws each stored figure again from the table beside it: python docs/results/redraw.py."""

from pathlib import Path

import pandas as pd

from labelprobe.report.charts import PLOTS

DOTS_PER_INCH = 90


def main() -> None:
    for path in sorted(Path(__file__).parent.glob("*/*.csv")):
        if (kind := path.stem.rpartition("-")[2]) in PLOTS:
            path.with_suffix(".png").write_bytes(PLOTS[kind](pd.read_csv(path)).png(DOTS_PER_INCH))


if __name__ == "__main__":
    main()
