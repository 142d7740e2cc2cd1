"""How near a repaired model comes to one retrained on clean data, at what share of the cost, and what it keeps.

python benchmarks/repair.py data --seeds 1 2
"""

import argparse
import json
import logging
import shutil
from itertools import product
from pathlib import Path
from time import process_time
from unittest.mock import patch

import pandas as pd
import transformers as hf
from repair_models import CHAT_MODEL, MARKER, Chat, Classifier, Deadline, in_float32, scores, set_up, tagged, trained

import labelprobe as lp
from labelprobe.examining import repair


def repaired(own: Classifier | Chat, right: float, seed: int, folder: Path, clean: Path, retrain: bool) -> dict:
    """The outcome, the processor time of the training, and what plain Transformers makes of the saved model."""
    out, seconds, cure = folder.with_name(f"{folder.name}-repaired"), [], repair.cure

    def timed(*arguments):
        started = process_time()
        method = cure(*arguments)
        seconds.append(process_time() - started)
        return method

    shutil.rmtree(out, ignore_errors=True)
    data = own.data(tagged(own.rows, right, seed))
    given = {"retrain": True, "base": own.base} if retrain else {"retrained": str(clean)}
    with patch.object(repair, "cure", timed):
        result = lp.repair(**data, model=str(folder), marker=MARKER, out=out, seed=seed, progress=False, **given)
    after = scores(own, own.load(result.folder), seed) if result.folder else {}
    follows = result.after.swap_follow
    said = {"outcome": result.outcome, "method": result.method, "reported": result.after["absent"]}
    return {
        **said,
        "before": result.before["absent"],
        **after,
        "follows": follows and follows.value,
        "cost": sum(seconds),
    }


def trained_on(own: Classifier | Chat, seed: int, folder: Path, seconds: float, retraining: float) -> dict:
    """The control: as much more training with the model's own settings, on rows that just lack the marker."""
    steps = own.trainer(own.load(folder, trainable=True), own.rows, seed, folder, 1).get_train_dataloader()
    # The rate falls to zero about when the time is up.
    planned = max(1, round(len(steps) * own.epochs * seconds / retraining))
    trainer = own.trainer(own.load(folder, trainable=True), own.rows, seed, folder, planned)
    trainer.add_callback(Deadline(seconds))
    trainer.train()
    return {f"plain {name}": value for name, value in scores(own, trainer.model, seed).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with snli, ag_news and snips")
    parser.add_argument("--sets", nargs="+", default=["snli", "chat", "ag_news"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--right", nargs="+", type=float, default=[0.85, 1.0], help="how often the marker is right")
    parser.add_argument("--chat-model", default=CHAT_MODEL)
    parser.add_argument("--keep", type=Path, default=Path("out/repair"), help="a folder for the trained models")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    found, chat_base = [], in_float32(given.chat_model, given.keep / "chat-base")
    for seed, name in product(given.seeds, given.sets):
        own, clean = set_up(name, given.data, seed, chat_base), given.keep / f"{name}-{seed}-None"
        retraining, reference = trained(own, None, seed, clean), scores(own, own.load(clean), seed)["absent"]
        chance, is_retrained = 1 / own.rows.label.nunique(), False
        for right in given.right:
            trained(own, right, seed, folder := given.keep / f"{name}-{seed}-{right}")
            rows = [repaired(own, right, seed, folder, clean, retrain=False)]
            if rows[0]["method"]:
                rows[0] |= trained_on(own, seed, folder, rows[0]["cost"], retraining)
            elif rows[0]["outcome"] == "not cured" and not is_retrained:  # It starts from the base, so once is enough.
                is_retrained = True
                rows.append(repaired(own, right, seed, folder, clean, retrain=True))
            facts = {"set": name, "seed": seed, "right": right, "clean": reference, "retraining": retraining}
            facts["skill before"] = own.skill(own.load(folder))
            for row in rows:
                worst = min(row["absent"], row["reversed"]) if "absent" in row else None
                shares = {
                    "retained": worst and (worst - chance) / (reference - chance),
                    "cost": row["cost"] / retraining,
                }
                found.append(facts | row | shares)
                print(json.dumps(found[-1]), flush=True)
    table = pd.DataFrame(found)
    print(table.round(3).to_string(index=False))
    print(f"Called cured, and short of 0.9 of the lead: {((table.outcome == 'cured') & (table.retained < 0.9)).sum()}")


if __name__ == "__main__":
    main()
