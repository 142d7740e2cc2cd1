"""A column of dates or numbers, put in order."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from labelprobe.data.task import Split
from perturbations import InputError

WAY_OUT = "Write every time as in 2026-01, 2026-01-31 or 2026-01-31 14:05, or as a whole number that rises with time."
DAY, MONTH, YEAR = r"(?P<day>0?[1-9]|[12]\d|3[01])", r"(?P<month>0?[1-9]|1[0-2])", r"(?P<year>(?:19|20)\d\d)"
PERIOD = r"(?P<month>0?[1-9]|[1-4]\d|5[0-3])"  # A month, a quarter or a week.
SHORT_YEAR = r"(?P<year>\d\d)"
# Dates that are numbers too, and have another order as numbers. One kept as a number has lost its outer zeros.
NUMBER_LIKE_DATES = (
    rf"{PERIOD}\.(?P<year>(?:19|20)\d\d|199|20\d|2)",
    rf"{YEAR}\.{PERIOD}",
    rf"{DAY}\.{MONTH}",
    rf"{MONTH}\.{DAY}",
    rf"{MONTH}\.{SHORT_YEAR}",
    rf"{MONTH}{YEAR}",
    *(
        rf"{first}(?=\d{{{digits}}}$){second}{year}"
        for first, second in ((DAY, MONTH), (MONTH, DAY))
        for year, digits in ((YEAR, 6), (SHORT_YEAR, 4))
    ),
)


def read_times(split: Split, column: str) -> NDArray[np.integer]:
    """Each row's rank in time. Times that can be read in two ways, with different orders, are refused."""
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
    elif rivals := [own for own in _as_dates(cells) if (own != orders[0]).any()]:
        at, fault = int((rivals[0] != orders[0]).argmax()), "may be a date or a number, and their orders differ"
    else:
        return orders[0]
    place = split.places.describe(at) if split.places else f"Row {at + 1}"
    raise InputError(
        f'{place}: "{column}" {f"holds {cells[at]!r}, which {fault}" if cells[at] else "is empty"}. {WAY_OUT}'
    )


def _as_dates(cells: pd.Series) -> Iterator[NDArray[np.integer]]:
    """The rows' ranks by each of `NUMBER_LIKE_DATES` that fits them all."""
    for form in NUMBER_LIKE_DATES:
        if all(re.fullmatch(form, cell) for cell in cells):
            parts = cells.str.extract(f"^{form}$").reindex(columns=["year", "month", "day"], fill_value="0")
            year, month, day = (parts.assign(year=parts.year.str.ljust(4, "0")).astype(int).to_numpy()).T
            yield np.unique((year * 100 + month) * 100 + day, return_inverse=True)[1] + 1
