"""A scan as one tokenizer sees it: which markers reach the model, and which answers a length limit takes away."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Labels, deal
from labelprobe.scanning.model_inputs import Chat, ModelInputs
from labelprobe.scanning.result import LEVELS, Scan, ScanFinding
from labelprobe.scanning.strength import measure

MOST_ROWS, MOST_CARRIERS = 5000, 200
Chats = Callable[[int], Chat]


def with_tokenizer(
    scan: Scan,
    corpus: Corpus,
    model: str,
    *,
    max_length: int | None = None,
    chats: Chats | None = None,
    trust_remote_code: bool = False,
) -> Scan:
    """`chats` gives a row's whole conversation, the reply last. Without `max_length`, the tokenizer's own limit holds.

    A marker that does not reach the model keeps its level, since the data leaks to any model that it does reach.
    """
    inputs = ModelInputs(model, corpus, max_length, chats, trust_remote_code)
    rows = np.sort(np.random.default_rng(0).permutation(len(corpus))[:MOST_ROWS])
    findings, unchecked = [], list(scan.unchecked)
    for found in scan.findings:
        if found.level != "note" and found.handle:
            if fate := _fate(found, corpus, inputs):
                found = replace(found, message=f"{found.message} {fate}")
            else:
                unchecked.append(f"Whether {model} can see {found.marker} was not checked.")
        findings.append(found)
    findings += _cut_off(corpus, inputs, rows.tolist())

    if chats and not inputs.has_template:
        unchecked.append(f"{model} has no chat template, so the turns were joined by newlines.")
    if inputs.refusals:
        row, reason = min(inputs.refusals.items())
        unchecked.append(
            f"The chat template of {model} refuses {len(inputs.refusals):,} of the rows that it was given, "
            f"such as {corpus.place(row)}: {reason}"
        )
    if inputs.limit is None:
        unchecked.append(f"Nothing was cut off, since {model} names no longest input. Give one with --max-length.")
    elif len(rows) < len(corpus):
        unchecked.append(f"Tokens were counted in a sample of {len(rows):,} rows.")
    ordered = sorted(findings, key=lambda found: LEVELS.index(found.level))
    return replace(scan, findings=tuple(ordered), unchecked=tuple(unchecked))


def _fate(found: ScanFinding, corpus: Corpus, inputs: ModelInputs) -> str:
    """A marker reaches the model if another class's form in its place changes the tokens."""
    tried = trimmed = erased = cut = 0
    for row, column, changed in _reversed(found, corpus):
        pair = inputs.both_ways(row, column, changed)
        if pair is None:
            continue
        one, other = pair
        tried += 1
        if one.text == other.text:
            trimmed += 1
        elif one.ids == other.ids:
            erased += 1
        elif one.kept == other.kept:
            cut += 1
        if tried == MOST_CARRIERS:
            break
    if not tried:
        return ""
    causes = {
        "its chat template leaves it out": trimmed,
        "its tokenizer erases it": erased,
        f"it is cut off at {inputs.limit or 0:,} tokens": cut,
    }
    hidden, why = sum(causes.values()), " or ".join(cause for cause, count in causes.items() if count)
    if not hidden:
        return f"{inputs.name} can see it."
    if hidden == tried:
        return f"{inputs.name} cannot see it, as {why}. Another model or setting may."
    return f"{inputs.name} can see it in {tried - hidden:,} of {tried:,} rows tried. In the others, {why}."


def _reversed(found: ScanFinding, corpus: Corpus) -> Iterator[tuple[int, str, str]]:
    """Rows that carry the marker, in random order: each with a column, and that cell with another class's form."""
    if (marker := found.handle) is None:
        return
    order = np.random.default_rng(0).permutation(len(corpus))
    for rows in np.array_split(order, len(order) // MOST_ROWS + 1):
        columns = corpus.options if marker.on_options else (marker.column,)
        cells = zip(*(corpus.texts(column, rows) for column in columns), strict=True)
        for row, texts, choices in zip(rows.tolist(), cells, corpus.choices(rows), strict=True):
            for column, text in zip(columns, texts, strict=True):
                if marker.read(text, choices) and (shown := marker.shown(text, choices)) is not None:
                    changed = marker.reverse(text, shown, choices, turn=row)[0]
                    yield from [(row, column, changed)] if changed != text else []


def _cut_off(corpus: Corpus, inputs: ModelInputs, rows: Sequence[int]) -> list[ScanFinding]:
    """A chat's answer is at its end, so it goes first. A plain row loses only text."""
    if inputs.limit is None:
        return []
    written = {row: own for row in rows if (own := inputs.of(row)) is not None}
    long = [row for row, own in written.items() if len(own.ids) > inputs.limit]
    if not long:
        return []
    longest, limit = max(len(own.ids) for own in written.values()), f"{inputs.limit:,} tokens"
    replies = {row: inputs.reply(row) for row in long}
    lost = [row for row, reply in replies.items() if reply and reply.start >= inputs.limit]
    clipped = [row for row, reply in replies.items() if reply and reply.start < inputs.limit < reply.stop]
    affected = sorted(lost + clipped) or long
    first = f"The first is {corpus.place(affected[0])}."
    if lost or clipped:
        marker = f"answers cut off at {limit}"
        message = (
            f"At {limit} of {inputs.name}, {len(affected):,} of {len(written):,} rows lose their answer: "
            f"{len(lost):,} all of it, and {len(clipped):,} its end. They teach the model nothing, or a broken answer."
        )
    else:
        marker = f"rows cut off at {limit}"
        message = (
            f"At {limit} of {inputs.name}, {len(long):,} of {len(written):,} rows lose their end."
            + " An answer that is put after such a text would be lost." * (inputs.chats is None)
        )
    return [
        ScanFinding(
            kind="form",
            level="suspect" if lost or clipped else "note",
            column=", ".join(corpus.inputs),
            marker=marker,
            rows=len(affected),
            message=f"{message} {first}",
            mend=f"Raise the limit to {longest:,} tokens, or shorten the text and not the end of the row.",
            **_strength(corpus, list(written), affected),
        )
    ]


def _strength(corpus: Corpus, rows: list[int], affected: list[int]) -> dict[str, Any]:
    """How well being cut off gives the class: for the class that it gives best, if a row can have several."""
    labelled = np.array(rows)[corpus.targets[rows].min(axis=1) >= 0]
    values, names = (
        np.isin(labelled, affected).astype(np.int64),
        ("no", "yes") if corpus.multi_label else corpus.classes,
    )
    slots = [own.astype(np.int64) for own in corpus.targets[labelled].T if len(set(own.tolist())) > 1]
    if not slots:
        return {"bits": 0.0, "entropy": 0.0, "balanced_accuracy": 0.5, "chance": 0.5}
    best = max((measure(values, Labels(own, names, deal(own))) for own in slots), key=lambda each: each.bits)
    return {"bits": best.bits, "entropy": best.entropy, "balanced_accuracy": best.accuracy, "chance": best.chance}
