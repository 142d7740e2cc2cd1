"""Uncertainty over texts. Resamples have a fixed seed, so two runs on one split are resampled alike."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from labelprobe.data.metrics import NO_LABEL, Targets

RESAMPLES, AT_ONCE = 2000, 100
LEVEL = 0.95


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
