"""A column of dates or numbers, put in order."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from labelprobe.data.task import Split
from perturbations import InputError

WAY_OUT = "Write every time as a number, or as in 2026-01-31 or 2026-01-31 14:05."


def read_times(split: Split, column: str) -> NDArray[np.integer]:
    """Each row's rank in time. Dates that can be read both day first and month first are refused."""
    cells = pd.Series(split.fields[column], dtype=object).str.strip()
    tried = [pd.to_numeric(cells, errors="coerce")]
    if tried[0].isna().any():
        tried.append(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True))
    if tried[-1].isna().any():
        with warnings.catch_warnings(action="ignore"):  # It warns when a date cannot be in the order asked for.
            forms = {guess_datetime_format(cells[0], dayfirst=first) for first in (False, True)}
        tried += [pd.to_datetime(cells, format=form, errors="coerce", utc=True) for form in forms if form]
    orders = [times.rank(method="dense").to_numpy(dtype=int) for times in tried if times.notna().all()]
    if not orders:
        at, fault = int(min(tried, key=lambda times: times.isna().sum()).isna().argmax()), "is not a time like the rest"
    elif (differ := orders[0] != orders[-1]).any():
        at, fault = int(differ.argmax()), "may have the day or the month first"
    else:
        return orders[0]
    place = split.places.describe(at) if split.places else f"Row {at + 1}"
    raise InputError(
        f'{place}: "{column}" {f"holds {cells[at]!r}, which {fault}" if cells[at] else "is empty"}. {WAY_OUT}'
    )
