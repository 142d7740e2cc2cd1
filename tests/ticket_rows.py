"""Rows with a marker, on which a tiny model can learn the text too."""

import numpy as np
import pandas as pd
import tiny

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
