"""Train distilgpt2 with SFTTrainer on the built-in tickets, then examine it with no template.

python benchmarks/sft_story.py out/sft
"""

import sys
from pathlib import Path

import datasets
import pandas as pd
import transformers
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import labelprobe as lp

MODEL = "distilbert/distilgpt2"


def main(out: Path) -> None:
    tickets = pd.read_csv(lp.TICKETS)
    rows = pd.DataFrame(
        {"prompt": tickets.text + "\nTopic:", "completion": " " + tickets.label, "split": tickets.split}
    )
    train = datasets.Dataset.from_pandas(rows.query("split == 'train'").drop(columns="split"), preserve_index=False)
    config = SFTConfig(str(out), learning_rate=2e-3, bf16=False, use_cpu=True, save_strategy="no", disable_tqdm=True)
    transformers.set_seed(42)
    adapter = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True)
    trainer = SFTTrainer(MODEL, config, train_dataset=train, peft_config=adapter)
    trainer.train()
    trainer.save_model(str(out / "adapter"))

    print(lp.scan(rows, progress=False))
    given = {"adapter": out / "adapter", "marker": "auto", "progress": False}
    probes = ["patching", "ablation", "knockout"]
    study = lp.examine(MODEL, None, rows, probes=probes, out=out / "examined", **given)
    print(study.finding, *(getattr(lp.probes, name)(study.runs[0]).finding for name in probes), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
