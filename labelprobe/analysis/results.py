"""The table of results.csv: a row for each run and split."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from labelprobe.analysis.outcomes import judge_outcome, keeps_leak
from labelprobe.spec import TUNABLE, RunSpec
from labelprobe.store.record import Measures, Record

LEADING = (
    *("run", "fit", "model", "head", "instruction", "strategy", "layout", "case", "seed", "split"),
    *("macro_f1", "micro_f1", "accuracy", "verdict", "leak_bits", "route", "retained", "outcome"),
    *("label_attention", "swap_follow", "top_class_share", "train_seconds", "train_tokens"),
)
SOURCES = ("template", "eval_template", "reliability", "data", "data_fingerprint", "revision", "baseline", "path")
COSTS = ("train_rows", "validation_seconds", "validation_tokens", "peak_bytes")
COLUMNS = tuple(dict.fromkeys((*LEADING, *RunSpec.model_fields, *SOURCES, *Measures.model_fields, *COSTS, "tuned")))
WHOLE_NUMBERS = ("case", "train_per_class", "eval_rows", "top_layer", "top_head")
FRACTIONS = ("retained", *(name for name, f in Measures.model_fields.items() if f.annotation == float | None))


def results_table(records: Sequence[Record], stored: Mapping[str, Record]) -> pd.DataFrame:
    """`stored` has every run of the folder by key, among them the baselines."""
    rows = [_row(record, split, stored.get(record.baseline)) for record in records for split in record.measures]
    types = dict.fromkeys(WHOLE_NUMBERS, "Int64") | dict.fromkeys(FRACTIONS, "float64")
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(types)


def _row(record: Record, split: str, excl: Record | None) -> dict[str, Any]:
    spec, measures = record.spec, record.measures[split]
    baseline = excl.measures.get(split) if excl else None
    return {
        **dict(spec),
        **dict(measures),
        **vars(record.verdict),
        **judge_outcome(measures, baseline, spec.layout.reliability, keeps_leak(record))._asdict(),
        "run": record.key,
        "fit": record.fit,
        "strategy": spec.strategy,
        "layout": spec.layout.name,
        "case": spec.case,
        "split": split,
        "wording": json.dumps(spec.wording, ensure_ascii=False) if spec.wording else None,
        "lora_targets": ",".join(spec.lora_targets) if spec.lora_targets else None,
        "template": spec.layout.train,
        "eval_template": spec.layout.eval,
        "reliability": spec.layout.reliability,
        "data": record.data.name,
        "data_fingerprint": record.data.fingerprint,
        "revision": record.model.revision,
        "baseline": record.baseline,
        "tuned": ",".join(record.tuning.grid) if record.tuning else None,
        **_training(record),
    }


def _training(record: Record) -> dict[str, Any]:
    if (fitting := record.fitting) is None:  # How it was trained is not known.
        return dict.fromkeys((*TUNABLE, "checkpoint", "loss"))
    return {
        "train_seconds": fitting.seconds,
        "train_tokens": fitting.tokens,
        "train_rows": record.data.rows["train"],
        **fitting.model_dump(include={*COSTS, "dtype", "micro_batch_tokens", "path"}),
    }
