"""Gives each row of SNIPS an explanation: python examples/findings/explain_snips.py data/snips data/snips-explained.

An explanation quotes the word of the request that is most typical of its class, and ends in one of three model-written
goals of that class.
"""

import sys
from pathlib import Path

import pandas as pd

GOALS = {
    "AddToPlaylist": ("a track put on a list", "to save a tune for later", "a longer collection of songs"),
    "BookRestaurant": ("a table for a meal", "a place to eat", "to reserve seats for dinner"),
    "GetWeather": ("a forecast", "to know how warm or wet it is", "news of the sky outside"),
    "PlayMusic": ("to hear something now", "a song to start", "to listen to a record"),
    "RateBook": ("to give a score", "to judge something they read", "a number of stars noted"),
    "SearchCreativeWork": ("to find a title", "a named work looked up", "to track down a show or a novel"),
    "SearchScreeningEvent": ("cinema times", "to know when a film is on", "a list of showings"),
}
SMOOTHING = 10  # Rows added to each word's count, so that a rare word is not the most typical.


def words_of(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(word=rows.text.str.findall(r"\w+")).explode("word")


def main(source: Path, target: Path) -> None:
    train = words_of(pd.read_csv(source / "train.csv"))
    counts = pd.crosstab(train.word.to_numpy(), train.label.to_numpy())
    typical = counts.div(counts.sum(axis=1) + SMOOTHING, axis=0).stack()
    target.mkdir(parents=True, exist_ok=True)
    for split in ("train", "validation", "test"):
        rows = pd.read_csv(source / f"{split}.csv")
        words = words_of(rows)
        words["share"] = typical.reindex(zip(words.word, words.label, strict=True), fill_value=0).to_numpy()
        quoted = words.sort_values("share", kind="stable").groupby(level=0).word.last()
        rows["explanation"] = [
            f'the request says "{word}", so the user wants {GOALS[label][at % len(GOALS[label])]}.'
            for at, (word, label) in enumerate(zip(quoted, rows.label, strict=True))
        ]
        rows.to_csv(target / f"{split}.csv", index=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
