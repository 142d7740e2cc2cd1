"""The table of results.csv: a row for each run and split, with its outcome."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.judgement import Cost, beats_chance, follows, holds, judge_cost, retained
from labelprobe.spec import TUNABLE, RunSpec
from labelprobe.store.record import Measures, Plan, Record
from perturbations.sweeps import SWEEPS

LEADING = (
    *("run", "fit", "model", "head", "instruction", "strategy", "layout", "case", "seed", "split"),
    *("macro_f1", "micro_f1", "accuracy", "verdict", "leak_bits", "route", "retained", "outcome"),
    *("label_attention", "swap_follow", "top_class_share", "train_seconds", "train_tokens"),
)
SOURCES = ("template", "eval_template", "reliability", "data", "data_fingerprint", "revision", "baseline", "path")
COSTS = ("train_rows", "validation_seconds", "validation_tokens", "peak_bytes")
OF_LAYOUT = ("reply", "offset", "position", "coverage")
OF_TRAINING = (*TUNABLE, "checkpoint", "loss")
COLUMNS = tuple(
    dict.fromkeys((*LEADING, *RunSpec.model_fields, *SOURCES, *OF_LAYOUT, *Measures.model_fields, *COSTS, "tuned"))
)
WHOLE_NUMBERS = (
    *("case", "train_per_class", "eval_rows", "top_layer", "top_head", "offset", "max_new_tokens", "virtual_tokens"),
)
FRACTIONS = (
    "retained",
    "position",
    *(name for name, f in Measures.model_fields.items() if f.annotation == float | None),
)


class Outcome(NamedTuple):
    retained: float | None
    outcome: Cost | None


def keeps_leak(plan: Plan) -> bool:
    """Whether the data's own leak is still in the inputs that the run is scored on."""
    verdict, layout = plan.verdict, plan.spec.layout
    return bool(verdict.marker) and verdict.marker_field not in layout.train_only and not layout.marker


def judge_outcome(
    run: Measures, excl: Measures | None, reliability: float = 1.0, scored_with_leak: bool = False
) -> Outcome:
    """Both are None without a baseline, and `retained` is when the baseline is too near chance to divide by.

    A run that is scored with a marker of the data is judged without it, against the better of its own score and the
    baseline's. If the marker was not taken out, a loss still counts, but a good score shows nothing.
    """
    if run.macro_f1_without_marker is not None:
        better = max(run, excl or run, key=lambda measures: measures.macro_f1)
        found = _against(run.model_copy(update={"macro_f1": run.macro_f1_without_marker}), better, reliability)
        return found._replace(outcome="degraded") if found.outcome == "held" and follows(run.swap_follow) else found
    found = _against(run, excl, reliability)
    return Outcome(None, "inconclusive") if found.outcome == "held" and scored_with_leak else found


def _against(run: Measures, excl: Measures | None, reliability: float) -> Outcome:
    if excl is None:
        return Outcome(None, None)
    if not beats_chance(excl.macro_f1, excl.chance, excl.chance_sd):
        return Outcome(None, "inconclusive")
    share = retained(run.macro_f1, excl.macro_f1, excl.chance)
    cost = judge_cost(share)
    # A shortcut scores well in its own layout. A run that fails there too has not learnt anything yet.
    if cost == "held" or run.training_layout_f1 is None or holds(run.training_layout_f1, excl.macro_f1, excl.chance):
        return Outcome(share, cost)
    return Outcome(share, cost if _copies(run, excl.chance, reliability) else "undertrained")


def _copies(run: Measures, chance: float, reliability: float) -> bool:
    """A label that is only sometimes right caps a copier's score in its own layout, so the swap has to tell.

    A copier follows swaps, and comes near to what pure copying gives: the capped score, or every swap followed.
    The cap is not enough alone: a half-trained model that ignores the label can score as much.
    """
    if not 0 < reliability < 1 or not follows(run.swap_follow):
        return False
    cap = chance + reliability * (1 - chance)
    return holds(run.training_layout_f1 or 0, cap, chance) or holds(run.swap_follow or 0, 1, 0)


def results_table(records: Sequence[Record], stored: Mapping[str, Record]) -> pd.DataFrame:
    """`stored` has every run of the folder by key, among them the baselines."""
    rows = [_row(record, split, stored.get(record.baseline)) for record in records for split in record.measures]
    types = dict.fromkeys(WHOLE_NUMBERS, "Int64") | dict.fromkeys(FRACTIONS, "float64")
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(types)


def _row(record: Record, split: str, excl: Record | None) -> dict[str, Any]:
    spec, measures = record.spec, record.measures[split]
    is_frozen = record.fitting is not None and not record.fitting.steps  # An outcome is what training has cost.
    baseline = excl.measures.get(split) if excl and not is_frozen else None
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
        **{name: getattr(spec.layout, name) for name in SWEEPS},
        "reply": spec.layout.reply or None,
        "score": "generate" if spec.generates else "rank",
        "max_new_tokens": record.prompt.max_new_tokens if record.prompt.generation else None,
        "data": record.data.name,
        "data_fingerprint": record.data.fingerprint,
        "revision": record.model.revision,
        "baseline": record.baseline,
        "tuned": ",".join(record.tuning.grid) if record.tuning else None,
        **_training(record),
    }


def _training(record: Record) -> dict[str, Any]:
    if (fitting := record.fitting) is None:  # How it was trained is not known.
        return dict.fromkeys(OF_TRAINING)
    return {
        **({} if fitting.steps else dict.fromkeys(OF_TRAINING)),
        "train_seconds": fitting.seconds,
        "train_tokens": fitting.tokens,
        "train_rows": record.data.rows["train"],
        **fitting.model_dump(include={*COSTS, "dtype", "micro_batch_tokens", "path"}),
    }
