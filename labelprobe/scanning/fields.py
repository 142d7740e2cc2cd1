"""Columns that give the class by themselves: metadata by its values, and one text of several by its words."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from labelprobe.scanning.candidates import Candidate, best_view, views_of
from labelprobe.scanning.characters import quoted, whole_word
from labelprobe.scanning.evidence import FOLDS, Floats, Labels, presence_evidence, table_evidence
from labelprobe.scanning.judging import judge, judge_all
from labelprobe.scanning.kinds import ColumnMarker
from labelprobe.scanning.markers import NUMBER
from labelprobe.scanning.patterns import PatternMarker
from labelprobe.scanning.result import Exhibit, ScanFinding
from labelprobe.scanning.searching import Survey, search, taught
from labelprobe.scanning.sentences import against_chance, unused
from labelprobe.scanning.strength import measure
from labelprobe.scanning.tokens import Tokens
from labelprobe.scanning.trials import Trial, label_of, sample_of

VIEWS = ("whole", "presence", "first character", "first two characters", "last character", "shape", "length")
MOST_VALUES, MOST_WORDS, ALONE = 20_000, 3, 0.1


def metadata(trial: Trial) -> list[ScanFinding]:
    """The column by its whole value or, if that tells clearly more, by a part, such as the month of a date."""
    candidate = _whole(trial)
    whole = [found for found in [candidate and judge(trial, candidate)] if found and found.level != "note"]
    reliability = whole[0].reliability if whole else 0
    texts = trial.texts(trial.sample)
    if reliability > 0.9 or len(set(texts)) < 10:
        return whole
    sightings = search(Survey(texts, len(trial.names)), trial.labels_of(trial.sample), trial.spellings, prose=False)[0]
    parts = judge_all(trial, [each._replace(candidate=each.candidate._replace(kind="field")) for each in sightings])
    return parts if any(found.reliability > reliability + 0.1 for found in parts) else whole


def _whole(trial: Trial) -> Candidate | None:
    rows = sample_of(trial.judged, trial.targets, most=MOST_VALUES)
    values, labels = trial.texts(rows), trial.labels_of(rows)
    filled = [value.strip() for value in values[:: len(values) // 500 + 1] if value]
    # Numbers, or ids such as "row-17" that differ in one number only.
    shapes = Counter(NUMBER.sub("0", value) for value in filled).most_common(1)
    numeric = any(shape.count("0") == 1 and count >= 0.9 * len(filled) for shape, count in shapes)
    views = views_of(ColumnMarker(), values, VIEWS, numeric=numeric)
    marker, evidence = best_view(views, values, labels)
    if evidence < (bar := labels.bar(len(views))):
        return None
    part = "range" if marker.edges else marker.view
    description = f"the column {quoted(trial.column)}"
    description = description if part == "whole" else f"{description}, by the {part} of its value,"
    marker = ColumnMarker(description=description.rstrip(","), view=marker.view, edges=marker.edges)
    return Candidate(taught(marker, values, labels), "field", bar)


def word_scores(tokens: Tokens, labels: Labels) -> Floats:
    """`[row, class]`: the held-out log likelihoods of naive Bayes over the words that each row has."""
    bag = tokens.bag[0]
    bag = bag[
        :,
        np.argsort(-bag.sum(axis=0), kind="stable")[
            : min(int((bag.sum(axis=0) > 1).sum()), 2_000_000 // len(labels.names))
        ],
    ]
    scores, total = np.zeros((len(labels), len(labels.names))), labels.counts(bag).toarray()
    for fold in range(FOLDS):
        if len(rows := np.flatnonzero(labels.folds == fold)):
            held: sparse.csr_array = bag[rows]
            counts = total - labels.take(rows).counts(held).toarray()
            # Smoothing in step with a class's size keeps unseen words from favouring small classes.
            counts = counts + (counts.sum(axis=0) + 1) / (counts.sum(axis=0) + 1).mean()
            scores[rows] = held @ np.log(counts / np.maximum(counts.sum(axis=0), 1e-9))
    return scores


def alone(trial: Trial, tokens: Tokens) -> ScanFinding | None:
    """One text of several that predicts without the others."""
    labels = trial.labels_of(trial.sample)
    scores = word_scores(tokens, labels)
    guesses = np.where(labels.sizes > 1, scores, -np.inf).argmax(axis=1)
    right = np.bincount(labels.of_row, guesses == labels.of_row, len(labels.names))[labels.sizes > 1]
    accuracy, chance = float((right / labels.sizes[labels.sizes > 1]).mean()), 1 / len(right)
    # Guesses made from each other's labels are not independent, which can double the variance.
    if accuracy - chance < ALONE * (1 - chance) or table_evidence(labels.table(guesses)) / 2 < labels.bar(1):
        return None
    strength, name = measure(guesses, labels), quoted(trial.column)
    sure = np.argsort(-(scores[np.arange(len(labels)), labels.of_row] - scores.mean(axis=1)))
    shown = trial.sample[[sure[0], *sure[labels.of_row[sure] != labels.of_row[sure[0]]][:1]]].tolist()
    what = f"whether a row is {quoted(trial.names[1])}" if trial.corpus.multi_label else "the class"
    return ScanFinding(
        "field", "suspect", trial.column, f"the words of {name} alone",
        strength.bits, strength.entropy, accuracy, chance,
        rows=int((trial.targets >= 0).sum()),
        message=f"Without the other text, {name} alone hints at {what}:"
        f" {against_chance(accuracy, chance, trial.part, trial.splits)}.{unused(trial.is_input)}",
        mend=f"If the task needs all the texts, train on {name} alone, and score the rows that it misses apart.",
        classes=trial.names[1:] if trial.corpus.multi_label else (),
        is_input=trial.is_input,
        examples=tuple(
            Exhibit(row, trial.corpus.place(row), label_of(trial.corpus, row), text, ())
            for row, text in zip(shown, trial.texts(shown), strict=True)
        ),
    )  # fmt: skip


def strong_words(tokens: Tokens, labels: Labels, first_class: int = 0) -> Iterator[Candidate]:
    """The ordinary words that lean most to a class, one for each."""
    bag, words = tokens.bag
    counts = labels.counts(bag)
    hits, size, carriers = counts.data, labels.sizes[counts.col], bag.sum(axis=0)[counts.row]
    excess = hits / size - (carriers - hits) / np.maximum(len(labels) - size, 1)
    bar = labels.bar(len(words) * len(labels.names))
    strong = np.flatnonzero(
        (presence_evidence(hits, carriers, size, len(labels)) >= bar) & (excess >= np.maximum(0.1, 0.75 * hits / size))
    )
    strong = strong[counts.col[strong] >= first_class]
    strong = strong[np.argsort(-excess[strong], kind="stable")]
    for at in strong[np.sort(np.unique(counts.col[strong], return_index=True)[1])][:MOST_WORDS]:
        word = words[counts.row[at]]
        pattern = whole_word(f"(?i:{re.escape(word)})", word, word)
        marker = PatternMarker(
            description=f"the word {quoted(word)}",
            pattern=pattern,
            view="presence",
            side="inside",
            margins=(" ", " "),
            needles=(word,),
        )
        yield Candidate(taught(marker, [marker.value(text) for text in tokens.texts], labels), "template", bar, "bare")
