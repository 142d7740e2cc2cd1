"""Scores of predictions `[example, slot]` against targets of the same shape, and their intervals."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Targets = NDArray[np.integer]
NO_LABEL = -1  # The prediction of a reply that names no class. It is wrong, and no class of its own.

RESAMPLES, AT_ONCE = 2000, 100
LEVEL = 0.95


def f1_scores(gold: Targets, predicted: Targets) -> dict[str, float]:
    """Macro-F1 over the classes that occur in `gold` or `predicted`, micro-F1, and the share of exact matches."""
    from sklearn.metrics import f1_score

    if gold.shape[1] == 1:
        pair, occurring = (gold[:, 0], predicted[:, 0]), np.union1d(gold, predicted[predicted != NO_LABEL])
    else:
        pair, occurring = (gold, predicted), np.flatnonzero((gold | predicted).any(axis=0))
    macro, micro = (
        float(f1_score(*pair, labels=occurring, average=average, zero_division=0)) if len(occurring) else 0.0
        for average in ("macro", "micro")
    )
    return {"macro_f1": macro, "micro_f1": micro, "accuracy": float((gold == predicted).all(axis=1).mean())}


def collapse(predicted: Targets) -> dict[str, float]:
    """The share of the commonest prediction, and the effective number of predictions (e to their entropy)."""
    shares = np.unique(predicted, axis=0, return_counts=True)[1] / len(predicted)
    return {
        "top_class_share": float(shares.max()),
        "effective_classes": float(np.exp(-(shares * np.log(shares)).sum())),
    }


def chance_level(gold: Targets, shuffles: int = 200) -> dict[str, float]:
    """The macro-F1 of guessing by class frequency, and its standard deviation on a split of this size.

    Such guessing gives each class an F1 equal to its frequency, so 1/n on average for one label in n.
    """
    single = gold.shape[1] == 1
    counts = np.bincount(gold[:, 0]) if single else gold.sum(axis=0)
    present = counts > 0
    if not present.any():
        return {"chance": 0.0, "chance_sd": 0.0}
    random = np.random.RandomState(0)
    guessed = []
    for _ in range(shuffles):
        guess = gold[random.permutation(len(gold))]
        hits = np.bincount(gold[gold == guess], minlength=len(counts)) if single else (gold & guess).sum(axis=0)
        guessed.append((hits[present] / counts[present]).mean())
    return {"chance": float(counts[present].mean() / len(gold)), "chance_sd": float(np.std(guessed))}


def resampled_macro_f1(gold: Targets, predicted: Targets) -> NDArray[np.floating]:
    """Macro-F1, as `f1_scores` defines it, on each bootstrap resample of the texts."""
    from scipy.sparse import csr_array

    if gold.shape[1] == 1:
        shape, texts = (len(gold), max(gold.max(), predicted.max()) + 1), np.arange(len(gold))
        has, gets = (
            csr_array((1.0 * (classes != NO_LABEL), (texts, classes.clip(0))), shape)
            for classes in (gold[:, 0], predicted[:, 0])
        )
    else:
        has, gets = csr_array(gold.astype(float)), csr_array(predicted.astype(float))
    hits, either = has.multiply(gets), has + gets
    scores = []
    for counts in _resamples(len(gold)):
        occurring = counts @ either
        f1 = 2 * (counts @ hits) / occurring.clip(1)
        scores.append(f1.sum(axis=1) / (occurring > 0).sum(axis=1).clip(1))
    return np.concatenate(scores)


def percentile_interval(resampled: NDArray[np.floating]) -> tuple[float, float]:
    low, high = np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)


def wilson_interval(share: float, texts: int) -> tuple[float, float]:
    """A text may count as a fraction, such as a mean over repeats. The interval then errs on the wide side."""
    from statsmodels.stats.proportion import proportion_confint

    low, high = proportion_confint(share * texts, texts, 1 - LEVEL, "wilson")
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


def score_interval(resampled: NDArray[np.floating], texts: int) -> tuple[float, float]:
    """Where all texts are right, or none is, every resample scores alike. The interval is then Wilson's."""
    low, high = percentile_interval(resampled)
    return wilson_interval(low, texts) if low == high and low in (0, 1) else (low, high)


def mean_over_texts(per_text: pd.DataFrame, by: Sequence[str], shares: Sequence[str] = ()) -> pd.DataFrame:
    """The mean `value` of each group with its interval: Wilson's for a `measure` in `shares`, else a bootstrap's."""
    rows, resamples = [], dict[int, NDArray[np.floating]]()
    for keys, group in per_text.dropna(subset="value").groupby(list(by), sort=False, dropna=False):
        row, values = dict(zip(by, keys, strict=True)), group.value.to_numpy(dtype=float)
        if row.get("measure") in shares:
            low, high = wilson_interval(values.mean(), len(values))
        else:
            if len(values) not in resamples:
                resamples[len(values)] = np.concatenate(list(_resamples(len(values)))) / len(values)
            low, high = percentile_interval(resamples[len(values)] @ values)
        rows.append({**row, "value": values.mean(), "low": low, "high": high, "texts": len(values)})
    return pd.DataFrame(rows, columns=[*by, "value", "low", "high", "texts"])


def _resamples(texts: int) -> Iterator[NDArray[np.integer]]:
    """How often each text is drawn, in a few resamples at a time."""
    random = np.random.RandomState(0)
    for _ in range(RESAMPLES // AT_ONCE):
        draws = random.randint(texts, size=(AT_ONCE, texts)) + texts * np.arange(AT_ONCE)[:, None]
        yield np.bincount(draws.ravel(), minlength=AT_ONCE * texts).reshape(AT_ONCE, texts)
