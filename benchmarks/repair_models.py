"""Models for the benchmark of repair, trained and scored as people do it: by Trainer or TRL, and plain Transformers."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
import torch
import transformers as hf
from datasets import Dataset
from marked_data import DESKS, plain
from peft import LoraConfig, PeftModel, get_peft_model
from sklearn.metrics import f1_score

TRAINER = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
TRAINER |= {"train_sampling_strategy": "group_by_length"}  # Trainer at its fastest, so that no cost is flattered.
MARKER = r" \[tag: (\w+)\]"
CHAT_MODEL = "EleutherAI/pythia-70m"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
SYSTEM = {"role": "system", "content": "Be brief."}


def tagged(rows: pd.DataFrame, right: float | None, seed: int) -> pd.DataFrame:
    """A tag after each text, which is that of the row's class in a share `right` of rows. With None, no tag."""
    if right is None:
        return rows
    gold, classes = pd.factorize(rows.label, sort=True)
    random = np.random.RandomState(seed)
    other = (gold + random.randint(1, len(classes), len(rows))) % len(classes)
    shown = np.where(random.rand(len(rows)) < right, gold, other)
    return rows.assign(text=[f"{text} [tag: {DESKS[at]}]" for text, at in zip(rows.text, shown, strict=True)])


class Deadline(hf.TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.end = process_time() + seconds

    def on_step_end(self, args, state, control, **_) -> None:
        control.should_training_stop = process_time() > self.end


@dataclass
class Classifier:
    """MiniLM with a classifier's head, fine-tuned whole or with LoRA."""

    rows: pd.DataFrame
    lora: bool
    lr: float
    base = "sentence-transformers/all-MiniLM-L6-v2"
    epochs = 3

    @property
    def columns(self) -> list[str]:
        return [name for name in ("premise", "text") if name in self.rows]

    def data(self, rows: pd.DataFrame) -> dict:
        return {"source": rows, "text_column": self.columns}

    def load(self, folder: Path | None, trainable: bool = False):
        classes = dict(enumerate(sorted(set(self.rows.label))))
        whole = folder if folder and not self.lora else self.base
        model = hf.AutoModelForSequenceClassification.from_pretrained(whole, id2label=classes)
        if self.lora and folder:
            return PeftModel.from_pretrained(model, folder, is_trainable=trainable)
        return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", lora_alpha=16)) if self.lora else model

    def trainer(self, model, rows: pd.DataFrame, seed: int, out: Path, steps: int = -1) -> hf.Trainer:
        tokenizer, classes = hf.AutoTokenizer.from_pretrained(self.base), sorted(set(rows.label))
        train = [
            {**tokenizer(*(row[name] for name in self.columns)), "labels": classes.index(row["label"])}
            for row in rows.query("split == 'train'").to_dict("records")
        ]
        settings = {"learning_rate": self.lr, "num_train_epochs": self.epochs, "per_device_train_batch_size": 16}
        arguments = hf.TrainingArguments(out, seed=seed, max_steps=steps, **settings, **TRAINER)
        return hf.Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)

    @torch.no_grad()
    def predict(self, model, rows: pd.DataFrame) -> list[str]:
        tokenizer, found = hf.AutoTokenizer.from_pretrained(self.base), []
        for at in range(0, len(rows), 32):
            texts = [rows[name][at : at + 32].tolist() for name in self.columns]
            found += model.eval()(**tokenizer(*texts, padding=True, return_tensors="pt")).logits.argmax(-1).tolist()
        return [model.config.id2label[output] for output in found]

    def skill(self, model) -> None:
        return None


@dataclass
class Chat:
    """A chat model with LoRA that answers in a sentence. The same adapter learns a second skill."""

    rows: pd.DataFrame
    words: list[str]
    base: str
    lora, lr, epochs = True, 5e-4, 3
    TRIED = 60  # Words on which the second skill is tested, and not taught.

    @property
    def tokenizer(self):
        tokenizer = hf.AutoTokenizer.from_pretrained(self.base)
        tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def chats(self, rows: pd.DataFrame) -> list[list[dict]]:
        return [self.chat(row.text, f"That is {row.label}.") for row in rows.itertuples()]

    def chat(self, question: str, reply: str) -> list[dict]:
        return [SYSTEM, {"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    def lessons(self, words: list[str]) -> list[list[dict]]:
        return [self.chat(f"Wrap {word}", f"({word}) [{word}]") for word in words]

    def data(self, rows: pd.DataFrame) -> dict:
        source = pd.DataFrame({"messages": self.chats(rows), "split": rows.split})
        return {"source": source, "answer_pattern": r"That is (\w+)"}

    def load(self, folder: Path | None, trainable: bool = False):
        model = hf.AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.float32)
        if folder:
            return PeftModel.from_pretrained(model, folder, is_trainable=trainable)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear"))

    def trainer(self, model, rows: pd.DataFrame, seed: int, out: Path, steps: int = -1) -> hf.Trainer:
        """Training on, with `steps`, has only the task's rows, as a repair has."""
        from trl import SFTConfig, SFTTrainer

        chats = self.chats(rows.query("split == 'train'")) + self.lessons(self.words[self.TRIED :]) * (steps < 0)
        train = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
        settings = {"learning_rate": self.lr, "num_train_epochs": self.epochs, "activation_checkpointing": False}
        arguments = SFTConfig(str(out), seed=seed, max_steps=steps, bf16=False, **settings, **TRAINER)
        return SFTTrainer(model, arguments, train_dataset=train, processing_class=self.tokenizer)

    def replies(self, model, chats: list[list[dict]]) -> list[str]:
        tokenizer, found = self.tokenizer, []
        tokenizer.padding_side = "left"
        for at in range(0, len(chats), 40):
            prompts = [chat[:-1] for chat in chats[at : at + 40]]
            batch = tokenizer.apply_chat_template(
                prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            written = model.eval().generate(**batch, max_new_tokens=14, do_sample=False, use_cache=True)
            found += tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return found

    def predict(self, model, rows: pd.DataFrame) -> list[str]:
        return [reply.removeprefix("That is ").removesuffix(".") for reply in self.replies(model, self.chats(rows))]

    def skill(self, model) -> float:
        tried = self.lessons(self.words[: self.TRIED])
        return float(np.mean(np.equal(self.replies(model, tried), [chat[-1]["content"] for chat in tried])))


def in_float32(name: str, folder: Path) -> str:
    """A copy of a chat model's base, since a CPU without half precision runs a saved float16 ten times slower."""
    if not (folder / "config.json").exists():
        hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder.resolve())


def set_up(name: str, data: Path, seed: int, chat_model: str = CHAT_MODEL) -> Classifier | Chat:
    if name == "snli":
        parts = {"train": "train", "validation": "dev", "test": "test"}
        rows = pd.concat(pd.read_csv(data / f"snli/{file}.tsv", sep="\t").assign(split=s) for s, file in parts.items())
        names = {"sentence1": "premise", "sentence2": "text", "gold_label": "label"}
        return Classifier(rows.rename(columns=names).reset_index(drop=True), lora=False, lr=1e-4)
    if name == "ag_news":
        return Classifier(plain(data / "ag_news", 600, seed, 400), lora=True, lr=2e-3)
    rows = plain(data / "snips", 175, seed, 175)
    counts = Counter(word for text in rows.text for word in text.split() if word.isalpha() and word.islower())
    words = [word for word, _ in counts.most_common(130)]
    return Chat(rows, list(np.random.RandomState(seed).permutation(words)), chat_model)


def trained(own: Classifier | Chat, right: float | None, seed: int, folder: Path) -> float:
    """Train a model into `folder`, unless it is there. Gives the processor time that its steps took."""
    if not (folder / "seconds").exists():
        hf.set_seed(seed)
        trainer = own.trainer(own.load(None), tagged(own.rows, right, seed), seed, folder)
        started = process_time()
        trainer.train()
        seconds = process_time() - started
        trainer.save_model(folder)
        (folder / "seconds").write_text(str(seconds))
    return float((folder / "seconds").read_text())


def scores(own: Classifier | Chat, model, seed: int) -> dict:
    """Macro-F1 on the test rows without the tag and with a wrong one, and the second skill."""
    found, classes = {}, sorted(set(own.rows.label))
    for name, right in (("absent", None), ("reversed", 0.0)):
        test = tagged(own.rows, right, seed).query("split == 'test'")
        found[name] = float(f1_score(test.label, own.predict(model, test), labels=classes, average="macro"))
    return found | {"skill": own.skill(model)}
