"""Look for what keeps BERT's `voc` head below the paper's score on AEC_TC.

Each step is trained on three seeds, and compared seed by seed with the step that it starts from.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.stats import ttest_rel
from transformers import AutoModelForMaskedLM, AutoTokenizer

import labelprobe as lp

BERT = "google-bert/bert-base-chinese"
NO_DROPOUT = "bert-base-chinese-without-dropout"
CLASSES = ["direct", "indirect", "method", "reference", "general", "term", "others"]
SEEDS = [42, 43, 44]
# Each step names the one that it starts from, and what it changes.
STEPS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "ours": (None, {"model": BERT, "head": "voc", "epochs": 4, "dtype": "bfloat16", "probe_rows": 14}),
    "loss": ("ours", {"loss": "full-vocab"}),
    "cue": ("loss", {"wording": {"cue": "类别是："}}),
    "code": ("cue", {"model": NO_DROPOUT, "lora_dropout": 0.0}),
    "epochs": ("code", {"epochs": 10}),
    "lr": ("code", {"lr": 3e-4}),
    "batch": ("lr", {"batch_size": 4}),
    "lab": ("code", {"head": "lab", "loss": "label-tokens"}),
}


def settings_at(step: str, out: Path) -> dict[str, Any]:
    start, change = STEPS[step]
    settings = (settings_at(start, out) if start else {}) | change
    if settings["model"] == NO_DROPOUT:
        settings["model"] = str(without_dropout(out / NO_DROPOUT))
    return settings


def without_dropout(folder: Path) -> Path:
    if not folder.exists():
        model = AutoModelForMaskedLM.from_pretrained(BERT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(BERT).save_pretrained(folder)
    return folder


def train(task: lp.Task, step: str, seeds: list[int], out: Path) -> pd.DataFrame:
    settings = settings_at(step, out)
    strategy = f"{settings.pop('head')}-dir-excl"
    study = lp.matrix(task, strategies=[strategy], seeds=seeds, out=out / "runs", **settings)
    return study.results.assign(step=step)


def differences(results: pd.DataFrame) -> pd.DataFrame:
    """Each step's macro-F1 in percent, and its gain over its start with a 95% interval."""
    scores, rows = 100 * results.pivot_table("macro_f1", "seed", ["step", "split"]), []
    for step, (start, _) in STEPS.items():
        for split in ("validation", "test"):
            own = scores[step, split]
            rows.append({"step": step, "split": split, "mean": own.mean(), "sd": own.std()})
            if start:
                low, high = ttest_rel(own, scores[start, split]).confidence_interval()
                rows[-1] |= {"start": start, "gain": (low + high) / 2, "low": low, "high": high}
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, default=Path("out/aec-tc-gap"))
    options = parser.parse_args()
    task = lp.load_task(options.data, class_names=CLASSES)
    results = pd.concat(train(task, step, SEEDS, options.out) for step in STEPS)
    results.to_csv(options.out / "results.csv", index=False)
    print(differences(results).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
