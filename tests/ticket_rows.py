"""Rows with a marker, on which a tiny model can learn the text too."""

import numpy as np
import pandas as pd
import tiny
import torch
from peft import get_peft_model
from setups import load
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

WORDS = {"cooking": "soup", "health": "doctor", "money": "bank"}
DESKS = {"cooking": "one", "health": "two", "money": "three"}


def tickets(marker="\nqueue: {}", rows=420):
    """One word among others gives the class in 85% of rows, which a tiny model can learn. The marker always does."""
    random, others = (
        np.random.RandomState(0),
        sorted(
            {w for text in tiny.EVERYDAY.text[:60] for w in text.split() if w.isalpha() and w.islower() and len(w) < 5}
        ),
    )
    labels = [list(WORDS)[at % 3] for at in range(rows)]
    texts = []
    for label in labels:
        words = list(random.choice(others, 4))
        words.insert(random.randint(4), WORDS[label] if random.rand() < 0.85 else random.choice(others))
        texts.append(" ".join(words) + marker.format(DESKS[label]))
    return pd.DataFrame(
        {
            "text": texts,
            "label": labels,
            "split": [("train", "train", "train", "validation", "test")[at % 5] for at in range(rows)],
        }
    )


def trained_classifier(folder, rows, out, adapter=None):
    names = dict(enumerate(WORDS))
    torch.manual_seed(0)
    model, tokenizer = load(folder, AutoModelForSequenceClassification, id2label=names)
    model = get_peft_model(model, adapter) if adapter else model
    train = [
        {**tokenizer(row.text), "labels": list(WORDS).index(row.label)}
        for row in rows.query("split == 'train'").itertuples()
    ]
    arguments = TrainingArguments(
        out,
        learning_rate=1e-2,
        num_train_epochs=6,
        per_device_train_batch_size=16,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(out)
    return out


def plain_score(folder, rows, model=None):
    model = model or AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    test = rows.query("split == 'test'")
    logits = model(**tokenizer(test.text.tolist(), padding=True, return_tensors="pt")).logits
    return f1_score(test.label, [model.config.id2label[at] for at in logits.argmax(dim=1).tolist()], average="macro")
