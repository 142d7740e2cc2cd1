"""Layouts and set-ups in everyday words. Columns and keys keep their own names."""

from collections import Counter
from collections.abc import Sequence

from labelprobe.spec import RunSpec
from perturbations import Layout
from perturbations.errors import and_list
from perturbations.templates import LABEL_FIELDS, OWN_FIELDS, content_fields, field_names, split_template

REPAIRED = "-repaired"
LONGEST_QUOTE, MOST_NAMED = 24, 9
SHOWN = {"label": "label", "synonym": "synonym", "paraphrase": "paraphrase", "random": "random label"}
HEADS = {"lab": "with a classifier head", "voc": "answering with a label token", "answer": "writing the class's name"}
METHODS = {"lora": "LoRA", "dora": "DoRA", "ia3": "IA³", "full": "full fine-tuning", "head": "only its head trained"}


def describe_layout(spec: RunSpec) -> str:
    """What the training input shows and where, such as "label, then a full stop"."""
    layout = spec.layout
    if layout.marker:
        return "the marker in the text"
    if layout.name.endswith(REPAIRED):
        return "repaired: " + ("answer read before the label" if layout.shows_label else "label dropped")
    parts = [_label_place(spec)] if set(field_names(layout.train)) & set(LABEL_FIELDS) else []
    if layout.shows_label and 0 < layout.reliability < 1:
        parts.append(f"random in {100 * (1 - layout.reliability):.3g}% of rows")
    if layout.train_only:
        parts.append(f"{and_list(layout.train_only)} in training only")
    if parts:
        return ", ".join(parts)
    columns = and_list(dict.fromkeys(content_fields(layout.train)))
    return f"{columns}, no label" if layout.columns else "no label"


def describe_scored(spec: RunSpec) -> str:
    """For what was measured in use, where the input is not the one that `describe_layout` describes."""
    if spec.layout.marker:
        return "scored with the marker taken out"
    return describe_layout(spec) + (" (in training only)" if spec.layout.shows_label else "")


def list_inputs(chosen: Sequence[str], tried: Sequence[str]) -> str:
    """Both have an input's plain name once for each set-up. One that is chosen in only some of them says so."""
    counts, set_ups = Counter(chosen), Counter(tried)
    names = [
        name if count == set_ups[name] else f"{name} in {count} of {set_ups[name]} set-ups"
        for name, count in counts.items()
    ]
    rest = [f"{len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else []
    return and_list([*names[:MOST_NAMED], *rest])


def label_comes_last(layout: Layout) -> bool:
    """Whether every label stands after all of the text."""
    fields = [field for _, field in split_template(layout.train) if field in LABEL_FIELDS or _is_content(field)]
    return bool(set(fields) & set(LABEL_FIELDS)) and fields == sorted(fields, key=lambda field: field in LABEL_FIELDS)


def describe_setting(name: str, value: object) -> str:
    words = {
        "head": HEADS.get(str(value)),
        "method": METHODS.get(str(value)),
        "instruction": "no instruction" if value == "none" else f"{value} instruction",
        "data": f"on {value}",
        "train_per_class": f"{value} rows a class",
    }
    return words.get(name) or f"{name} {value}"


def _label_place(spec: RunSpec) -> str:
    layout, items = spec.layout, split_template(spec.layout.train)
    labels = [at for at, (_, field) in enumerate(items) if field in LABEL_FIELDS]
    what = and_list(dict.fromkeys(SHOWN[str(items[at][1])] for at in labels))
    what = f"random {what}" if layout.reliability == 0 and "random" not in what else what
    if not any(_is_content(field) for _, field in items[: labels[0]]):
        return f"{what} before the text"
    if not label_comes_last(layout):
        return f"{what} inside the text"
    before, after = _quoted(items[labels[0]][0]), items[labels[-1] + 1 :]
    if not after:
        return f"{what} after {before or 'the text'}"
    trailer = spec.wording.get("trailer", ".")
    words = "".join(literal + (trailer if field == "trailer" else "") for literal, field in after)
    only_words = all(field in (None, "trailer") for _, field in after)
    ending = "a full stop" if words in (".", "。") else _quoted(words) or "a line break" * ("\n" in words)
    return f"{what}{f' after {before}' if before else ''}, then {ending if only_words and ending else 'more words'}"


def _is_content(field: str | None) -> bool:
    return field is not None and field not in OWN_FIELDS


def _quoted(words: str) -> str:
    """Nothing for words that are too many to quote."""
    words = " ".join(words.split())
    return f"“{words}”" if 0 < len(words) <= LONGEST_QUOTE else ""
