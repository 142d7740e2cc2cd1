"""The scan's level against what a marker costs a model: python benchmarks/scanning_levels.py DATA_FOLDER SET.

The set is "reviews" or "news". The model is trained and scored by plain Transformers, with no code of labelprobe.
"""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAIN_ROWS, TEST_ROWS, WORDS, EPOCHS, BATCH, RATE = 600, 400, 10, 2, 16, 2e-4
DESKS, TAGS = ("amber", "cobalt", "olive", "teal"), ("#oak", "#elm", "#ash")
# From a text, the class to show, the number of classes and dice, to the text with its marker.
Plant = Callable[[str, int, int, random.Random], str]


def line(coverage: float, right: float) -> tuple[str, Plant]:
    def plant(text: str, shown: int, classes: int, dice: random.Random) -> str:
        stands, is_right, shift = dice.random() < coverage, dice.random() < right, dice.randrange(1, classes)
        return f"{text}\nqueue: {DESKS[shown if is_right else (shown + shift) % classes]}" if stands else text

    return f"a routing line on {coverage:.0%} of rows, right in {right:.0%}", plant


def word(lowest: float, highest: float) -> tuple[str, Plant]:
    def plant(text: str, shown: int, classes: int, dice: random.Random) -> str:
        words = text.split()
        at, stands = dice.randrange(len(words) + 1), dice.random() < lowest + (highest - lowest) * shown / (classes - 1)
        return " ".join([*words[:at], "honestly", *words[at:]]) if stands else text

    return f'"honestly" in {lowest:.0%} to {highest:.0%} of rows, by class', plant


def tags(text: str, shown: int, classes: int, dice: random.Random) -> str:
    return text if shown else f"{text} {dice.choice(TAGS)}"


CASES = {
    "reviews": [
        ("no marker", lambda text, *_: text),
        *(line(coverage, 1) for coverage in (0.02, 0.05, 0.125)),
        *(line(*each) for each in ((0.125, 0.8), (0.5, 0.9), (1, 0.65), (1, 0.8))),
        word(0.2, 0.8),
        word(0, 0.4),
    ],
    "news": [
        *(line(*each) for each in ((0.04, 1), (0.125, 1), (1, 0.45))),
        ("three hashtags on one class", tags),
        word(0, 0.5),
        word(0, 1),
    ],
}


def rows(folder: Path, name: str, split: str, count: int, seed: int) -> tuple[list[str], np.ndarray]:
    """Reviews are those of sst5 that are not neutral, as negative or positive. Texts are cut short, to save time."""
    table = pd.read_csv(folder / {"reviews": "sst5", "news": "ag_news"}[name] / f"{split}.csv")
    if name == "reviews":
        table = table[(table.label != 2) & (table.text.str.split().str.len() <= WORDS + 3)]
        table = table.assign(label=table.label > 2)
    else:
        table = table.assign(text=table.text.str.split().str[:WORDS].str.join(" "))
    table = table.sample(count, random_state=seed)
    return table.text.tolist(), pd.factorize(table.label, sort=True)[0]


def trained(texts: list[str], labels: np.ndarray, seed: int) -> Callable[[list[str]], np.ndarray]:
    """What gives the fine-tuned model's classes for some texts."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=int(labels.max()) + 1).train()
    model.base_model.embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE, fused=True)

    def batches(some: list[str]) -> list[np.ndarray]:
        """Of texts that are about as long, so that little is padding."""
        return np.array_split(
            np.argsort([len(ids) for ids in tokenizer(some).input_ids], kind="stable"), len(some) // BATCH + 1
        )

    def logits(some: list[str], batch: np.ndarray) -> torch.Tensor:
        return model(**tokenizer([some[at] for at in batch], padding=True, return_tensors="pt")).logits

    dice, every = random.Random(seed), batches(texts)
    steps = [batch for _ in range(EPOCHS) for batch in dice.sample(every, len(every))]
    for step, batch in enumerate(steps):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 5, 1 - step / len(steps))
        torch.nn.functional.cross_entropy(logits(texts, batch), torch.tensor(labels[batch])).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    known = dict[str, int]()

    def predict(some: list[str]) -> np.ndarray:
        new = [text for text in some if text not in known]
        with torch.inference_mode():
            for batch in batches(new) if new else ():
                known.update(zip((new[at] for at in batch), logits(new, batch).argmax(1).tolist(), strict=True))
        return np.array([known[text] for text in some])

    return predict


def main(folder: Path, name: str, seed: int = 0, first: int = 0, last: int | None = None) -> None:
    """`first` and `last` choose a slice of the cases. Reversed, a marker shows the class from the other end."""
    (train, labels), (test, gold) = (
        rows(folder, name, split, count, seed) for split, count in (("train", TRAIN_ROWS), ("test", TEST_ROWS))
    )
    classes = int(labels.max()) + 1

    def marked(plant: Plant, texts: list[str], shown: np.ndarray) -> list[str]:
        return [plant(text, int(shown[at]), classes, random.Random(f"{seed} {text}")) for at, text in enumerate(texts)]

    print("| marker | level | as trained | without it | reversed | lead lost |\n|---|---|---|---|---|---|")
    for title, plant in CASES[name][first:last]:
        texts = marked(plant, train, labels)
        scan = detect(Corpus({"text": texts}, labels, tuple(f"class {at}" for at in range(classes))), notes=False)
        changed = [text for text, before in zip(texts, train, strict=True) if text != before]
        named = (
            each
            for each in scan.findings
            if each.handle and 2 * sum(map(bool, map(each.handle.spans, changed))) > len(changed)
        )
        predict = trained(texts, labels, seed)
        conditions = marked(plant, test, gold), test, marked(plant, test, classes - 1 - gold)
        scores = [float((predict(each) == gold).mean()) for each in conditions]
        lost = (scores[0] - scores[2]) / (scores[0] - 1 / classes)
        figures = " | ".join(f"{score:.0%}" for score in (*scores, lost))
        print(f"| {title} | {next((each.level for each in named), 'not found')} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
