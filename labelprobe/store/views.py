"""A stored run's measurements, summed over texts."""

import pandas as pd

from labelprobe.store.run import Run


def confusion_table(run: Run, split: str | None = None) -> pd.DataFrame:
    """Texts by `gold` and `predicted` class, leaving out empty cells. Multi-label: each class's four counts."""
    gold, predicted = run.targets(split)
    if run.record.data.multi_label:
        cells = {
            "true_positive": (1, 1),
            "false_positive": (0, 1),
            "false_negative": (1, 0),
            "true_negative": (0, 0),
        }
        counts = {name: ((gold == has) & (predicted == gets)).sum(axis=0) for name, (has, gets) in cells.items()}
        shares = {"gold_share": gold.mean(axis=0), "predicted_share": predicted.mean(axis=0)}
        return pd.DataFrame({"class": run.classes, **counts, **shares})
    pairs = pd.DataFrame(
        {
            name: pd.Categorical.from_codes(values[:, 0], list(run.classes))
            for name, values in (("gold", gold), ("predicted", predicted))
        }
    )
    return pairs.groupby(["gold", "predicted"], observed=True).size().rename("texts").reset_index()


def attention_table(run: Run, split: str | None = None, by_field: bool = False) -> pd.DataFrame:
    """The read position's mean attention by layer, head and role, beside the pretrained and the uniform share."""
    per_text, keys = run.table("attention", run.split(split)), ["layer", "head", "role", *["field"] * by_field]
    if "field" not in per_text:  # Format 1 had one text and no other field.
        per_text["field"] = per_text.role.where(per_text.role == "text", "")
    shares = per_text.groupby(["row", *keys], sort=False)[["attention", "pretrained", "uniform"]].sum(min_count=1)
    return shares.groupby(keys, sort=False).mean().reset_index()
