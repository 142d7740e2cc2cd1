"""Folders of earlier formats, opened as if they were of the present one. Their runs are never rewritten."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from labelprobe.data.splits import first_places, split_again
from labelprobe.data.task import Split, Task
from labelprobe.notices import Notice
from perturbations import InputError, Layout

if TYPE_CHECKING:
    from labelprobe.store.record import Plan, Record

# What runs were trained with before each of these could be set. A new setting adds its line, whatever its default.
EARLIER_SETTINGS = {
    "method": "lora",
    "shots": 0,
    "shot_labels": "true",
    "label_in": None,
    "score": "rank",
    "max_new_tokens": None,
    "virtual_tokens": None,
    "quantize": None,
}
# Formats 1 and 2 stored sentences. These are the ones whose codes a conclusion asks for.
OPENINGS = {"The data leaks. ": "data-leaks", "The data may leak. ": "data-may-leak"}
INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]|\\s+(?=[\u3000-\u9fff])|(?<=[\u3000-\u9fff])\\s+")


def upgraded_record(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `run.json`. Those of the other JSON files need no change."""
    if "spec" not in stored:
        return stored
    spec, prompt = EARLIER_SETTINGS | stored["spec"], dict(stored["prompt"])
    if spec["dtype"] == "auto":
        spec["dtype"] = stored["fitting"]["dtype"] if stored["fitting"] else "float32"
    if "causal" in prompt:
        prompt["architecture"] = "decoder" if prompt.pop("causal") else "encoder"
    return stored | {"spec": spec, "prompt": prompt, "notices": list(map(_coded, stored["notices"]))}


def _coded(notice: Any) -> Any:
    for opening, code in OPENINGS.items():
        if isinstance(notice, str) and notice.startswith(opening):
            return Notice(code, finding=notice.removeprefix(opening))
    return notice


def stored_notice(text: str) -> Notice:
    """From a file that holds one: its code and values, or in formats 1 and 2 its sentence."""
    return Notice.of(json.loads(text) if text.startswith('{"code"') else text)


def upgraded_table(name: str, table: pd.DataFrame) -> pd.DataFrame:
    """Format 1 had one text and no other field."""
    if name == "attention" and "field" not in table:
        return table.assign(field=table.role.where(table.role == "text", ""))
    return table


def is_outdated_probe(options: Mapping[str, Any], layout: Layout) -> bool:
    """Probe tables of format 1 were measured with the gold class in a `{random}` field."""
    return "format" not in options and "{random}" in layout.train


def is_earlier_failure_of(failure: Mapping[str, Any], plan: "Plan") -> bool:
    """Formats 1 and 2 filed a failure under a key that no plan has, so it is known by what it says of its run."""
    spec = plan.spec
    described = {"model": spec.model, "strategy": spec.strategy, "layout": spec.layout.name, "seed": spec.seed}
    return "format" not in failure and described.items() <= failure.items()


def earlier_dtypes(records: Sequence["Record"]) -> dict[str, str]:
    """What `auto` stood for, by model revision, where format 1 took bfloat16 on a GPU and did not note it."""
    return {
        record.model.revision: "bfloat16"
        for record in records
        if record.format == 1 and record.fitting and (record.fitting.device, record.spec.dtype) == ("cuda", "bfloat16")
    }


def earlier_split(task: Task, records: Sequence["Record"]) -> Task | None:
    """The same rows as an earlier release split them, if the folder has runs on that split and none on the task's.

    A run on a sample stores the sample alone, so the split is made again, and must have the stored fingerprint.
    """
    stored = {record.data.fingerprint for record in records if record.data.classes == task.classes}
    if not task.made or not stored or task.fingerprint in stored:
        return None
    for copies in (_copies_of_format_2, _copies_of_format_1):
        with suppress(InputError):  # That release would have refused these rows.
            if (earlier := split_again(task, copies)).fingerprint in stored:
                return earlier
    return None


def _copies_of_format_1(train: Split) -> NDArray[np.integer]:
    """Only equal texts stayed on one side."""
    return first_places(train.texts)


def _copies_of_format_2(train: Split) -> NDArray[np.integer]:
    """Texts stayed on one side if they differed in letter case, spacing or the order of their options."""
    options = train.choices or [()] * len(train)
    rows = ("\n".join([text, *sorted(row, key=_folded)]) for text, row in zip(train.texts, options, strict=True))
    return first_places(map(_folded, rows))


def _folded(text: str) -> str:
    return " ".join(INVISIBLE.sub("", unicodedata.normalize("NFC", text)).casefold().split())
