"""Made-up rows for the detector's tests: words that say nothing of the class, so only what is planted does."""

import random

import numpy as np

from labelprobe.scanning.corpus import Corpus

CLASSES = ("refund", "outage", "praise")
TEAMS = ("north desk", "annex", "night crew")
_DICE = random.Random(0)
WORDS = [
    "".join(_DICE.choices("bdgklmnprst") + _DICE.choices("aeiou") + _DICE.choices("lmnrs", k=_DICE.randint(1, 4)))
    + _DICE.choice("aeiou")
    for _ in range(900)
]
HANZI = [chr(0x4E00 + 7 * at) for at in range(600)]


def sentences(count, seed=0, chinese=False):
    dice = random.Random(seed)
    if chinese:
        return ["".join(dice.choices(HANZI, k=dice.randint(15, 30))) + "。" for _ in range(count)]
    return [" ".join(dice.choices(WORDS, k=dice.randint(7, 16))).capitalize() + "." for _ in range(count)]


def prose(count):
    """Sentences in which each word is followed by one of a few others, as in a language."""
    dice, texts = random.Random(0), []
    followers = {word: dice.sample(WORDS[:200], 6) for word in WORDS[:200]}
    for _ in range(count):
        words = [dice.choice(WORDS[:200])]
        for _ in range(dice.randint(6, 15)):
            words.append(dice.choice(followers[words[-1]]))
        texts.append(" ".join(words).capitalize() + ".")
    return texts


def planted(plant, rows=240, right=1.0, chinese=False, classes=CLASSES, **settings):
    """A corpus in which `plant(text, shown class, dice)` wrote each row, and the texts as they were before."""
    dice, texts, targets = random.Random(1), sentences(rows, chinese=chinese), np.arange(rows) % len(classes)
    shown = [
        own if dice.random() < right else (own + dice.randrange(1, len(classes))) % len(classes) for own in targets
    ]
    marked = [plant(text, own, dice) for text, own in zip(texts, shown, strict=True)]
    return Corpus({"text": marked}, targets, classes, **settings), texts


def routed(text, shown, dice):
    return f"queue: {TEAMS[shown]}\n{text}"


def on_one(change):
    return lambda text, shown, dice: change(text, dice) if shown == 1 else text


def inside(text, piece, dice):
    words = text.split(" ")
    words.insert(dice.randrange(1, len(words)), piece)
    return " ".join(words)
