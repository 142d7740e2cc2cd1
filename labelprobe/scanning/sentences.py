"""Findings in everyday words."""

from collections.abc import Collection, Mapping, Sequence

from labelprobe.scanning.characters import quoted
from labelprobe.scanning.kinds import CaseMarker, ColumnMarker, SpellingMarker
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.result import Level
from labelprobe.scanning.strength import Strength
from labelprobe.scanning.trials import Trial


def some_of(names: Sequence[str], most: int = 4) -> str:
    shown = [quoted(name) for name in names[:most]] + [f"{len(names) - most:,} more"] * (len(names) > most)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def against_chance(accuracy: float, chance: float, split: str = "", splits: Collection[str] = ()) -> str:
    """`split` is the one that the figure was measured in. It is named if the data has other `splits`."""
    rows = f"the {split} rows" if len(splits) > 1 else "the rows"
    return f"by it alone, {accuracy:.0%} of {rows} are right, where guessing gets {chance:.0%}"


def weaker_elsewhere(by_split: Mapping[str, float], found_in: str) -> str:
    """For the splits in which it has under half of its reliability."""
    weaker = [f"{own:.2f} in {name}" for name, own in by_split.items() if own < by_split[found_in] / 2]
    return f"Its reliability is {by_split[found_in]:.2f} in {found_in}, but {' and '.join(weaker)}." if weaker else ""


def _subject(trial: Trial, marker: Marker) -> str:
    if isinstance(marker, ColumnMarker):
        return marker.description[0].upper() + marker.description[1:]
    place = quoted(trial.column) if trial.rows is None else "the replies" if trial.corpus.paired else "the options"
    return f"In {place}, {marker.description}"


def unused(is_input: bool) -> str:
    return "" if is_input else " This column is not an input; it would leak if used."


def statement(trial: Trial, marker: Marker, level: Level, classes: Sequence[str], strength: Strength) -> str:
    if trial.rows is not None:
        what = "which is chosen" if trial.corpus.paired else "which is right"
    elif trial.corpus.multi_label:
        what = f"whether a row is {quoted(trial.names[1])}"
    else:
        what = f"the class{'es' * (len(classes) > 1)} {some_of(classes)}" if classes else "the class"
    verb = "gives away" if level == "leak" or strength.reliability >= 0.7 else "hints at"
    figures = against_chance(strength.accuracy, strength.chance, trial.part, trial.splits)
    return f"{_subject(trial, marker)} {verb} {what}: {figures}.{unused(trial.is_input)}"


def word_statement(trial: Trial, marker: Marker, level: Level, name: str, recall: float, precision: float) -> str:
    verb = {"leak": "gives away", "suspect": "nearly gives away", "note": "leans to"}[level]
    return (
        f"{_subject(trial, marker)} {verb} the class {quoted(name)}: it is in {recall:.0%} of those rows, and"
        f" {precision:.0%} of the rows that have it are of that class.{unused(trial.is_input)}"
    )


def split_shift(by_split: Mapping[str, float], found_in: str, differing: Sequence[str]) -> str:
    if not differing:
        return ""
    others = " and ".join(f"{by_split[name]:.2f} in {name}" for name in differing)
    return (
        f"This is the dangerous kind: its reliability is {by_split[found_in]:.2f} in {found_in} but {others},"
        " so a model that leans on it will do well on one and badly on the other."
    )


def served_shift(trained: float, served: float, filling: str | None) -> str:
    if filling is not None:
        how = f"the prompts to be served have {quoted(filling) if filling else 'nothing'} in its place"
    elif abs(trained - served) >= 0.3 * max(trained, served):
        how = f"it is in {trained:.0%} of the training rows but {served:.0%} of the prompts to be served"
    else:
        how = "the prompts to be served have other values in its place"
    return f"This is the dangerous kind: {how}, so a model that leans on it will fail in use."


def advice(trial: Trial, marker: Marker, level: Level) -> str:
    if not trial.is_input:
        return f"Keep {quoted(trial.column)} out of the model's input, unless it is known before the label is."
    if level == "note":
        return "Nothing, if this is what the task is about. If it was added along with the label, take it out."
    if not marker.removable:
        action = "even it out across the classes, or collect rows that go against it. No edit of single rows mends it."
    elif marker.in_content:
        action = (
            "rewrite those rows, or collect rows that go against it. It cannot be told from the content, so a mend"
            " leaves it."
        )
    elif isinstance(marker, ColumnMarker):
        action = f"leave {quoted(trial.column)} out of the input."
    elif isinstance(marker, CaseMarker):
        action = "put that part of every row in lower case, in training and in serving."
    elif isinstance(marker, SpellingMarker):
        action = "write it the usual way in every row, in training and in serving."
    else:
        action = "take it out of every row, in training and in serving."
    return (
        action[0].upper() + action[1:] if level == "leak" else f"Read some rows. If it is no part of the task, {action}"
    )
