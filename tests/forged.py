"""Studies with any numbers, forged from the stored folder. Nothing here trains."""

import json
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import pandas as pd

import labelprobe as lp
from labelprobe.spec import digest
from perturbations import CASES, baseline

STORED = Path(__file__).parent / "stored/format-1"
CLEAN, LEAKING = STORED / "runs/a9be2f681f65348c", STORED / "runs/2d57a74fc53041b7"


class Forge:
    """An output folder. Its runs are copies of the stored two, with other settings and scores."""

    def __init__(self, out):
        self.out = Path(out)
        copytree(STORED / "tasks", self.out / "tasks")
        copy(STORED / "labelprobe.json", self.out)

    def add(
        self, layout=None, score=None, *, cue=0, fit=None, sample=None, verdict=None, measures=None, splits=(), **spec
    ):
        """`layout` is None for the baseline, or a Case's number. Another `cue` stands for other built-in wording."""
        source = CLEAN if layout is None else LEAKING
        layout = baseline("voc") if layout is None else CASES[layout] if isinstance(layout, int) else layout
        record = json.loads((source / "run.json").read_text())
        shared = {"seed": 42, **{name: value for name, value in spec.items() if name != "read_at"}}
        record["baseline"] = digest(shared, cue)
        own = digest(shared, cue, vars(layout), spec, sample)
        record["key"] = record["fit"] = record["baseline"] if source is CLEAN else own
        record["fit"] = fit or record["fit"]
        record["spec"] |= {**spec, "layout": {n: getattr(layout, n) for n in ("name", "train", "eval", "reliability")}}
        record["model"]["revision"] = digest(record["spec"]["model"])
        record["prompt"]["reliability"] = layout.reliability
        record["prompt"]["eval"][1]["options"][0][0] += cue
        record["verdict"] |= verdict or {}
        if sample:
            copy(self.out / f"tasks/{record['data']['sample']}.parquet", self.out / f"tasks/{sample}.parquet")
            record["data"]["sample"] = sample
        for own_measures in record["measures"].values():
            own_measures |= ({} if score is None else {"macro_f1": score, "accuracy": score}) | (measures or {})
        folder = copytree(source, self.out / "runs" / record["key"], ignore=ignore_patterns("probes"))
        for name, value in dict(splits).items():
            record["measures"][name] = record["measures"]["test"] | {"macro_f1": value}
            table = pd.read_parquet(folder / "predictions.parquet")
            pd.concat([table, table.query("split == 'test'").assign(split=name)]).to_parquet(
                folder / "predictions.parquet"
            )
        (folder / "run.json").write_text(json.dumps(record))
        return folder

    def seeds(self, layout, scores, **changes):
        return [self.add(layout, score, seed=seed, **changes) for seed, score in enumerate(scores, 1)]

    def study(self):
        return lp.load_study(self.out)
