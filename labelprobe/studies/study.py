"""Study: finished runs, their results and their report."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from labelprobe.analysis.findings import headline
from labelprobe.analysis.panels import Panel, in_reading_order, make_panels
from labelprobe.analysis.results import results_table
from labelprobe.report.tables import to_csv
from labelprobe.store.folder import Folder, write_atomically
from labelprobe.store.run import Run
from perturbations import InputError
from perturbations.errors import listing


class Study:
    """The runs in an output folder, or those of them with the given keys."""

    def __init__(self, out: str | Path, keys: Collection[str] | None = None) -> None:
        self._folder = Folder(out)
        self.out = self._folder.path
        stored = self._folder.runs()
        self._stored = {run.key: run.record for run in stored}
        self.runs = in_reading_order([run for run in stored if keys is None or run.key in keys])
        self.failures = [failure for failure in self._folder.failures() if keys is None or failure["run"] in keys]
        self.other_runs = len(stored) - len(self.runs)

    @property
    def results(self) -> pd.DataFrame:
        """A row for each run and split, with the columns of results.csv."""
        return results_table([run.record for run in self.runs], self._stored)

    @property
    def finding(self) -> str:
        return headline(self.panels)

    @cached_property
    def panels(self) -> list[Panel]:
        return make_panels(self.runs, self.results)

    def get(self, **columns: Any) -> Run:
        """The one run with these values in `results`, such as `get(case=8, head="voc")`."""
        table = self.results
        if unknown := [name for name in columns if name not in table]:
            raise InputError(f"The results have no column {listing(unknown)}.")
        for name, value in columns.items():
            table = table[table[name].isna() if value is None else (table[name] == value).fillna(False)]
        table = table.drop_duplicates("run")
        if len(table) == 1:
            return next(run for run in self.runs if run.key == table.run.iloc[0])
        if table.empty:
            raise InputError(f"No run has {', '.join(f'{name}={value!r}' for name, value in columns.items())}.")
        settings = [*type(self.runs[0].spec).model_fields, "template", "data_fingerprint"]
        differing = [name for name in settings if table[name].nunique(dropna=False) > 1]
        raise InputError(f"{len(table)} runs match. Choose one by {listing(differing or ['run'])}.")

    def write_report(self) -> Path:
        """Write results.csv, figures/ and report.html for all the runs now in the folder."""
        from labelprobe.report.page import report_files

        with self._folder.lock("report"):
            whole = Study(self.out)
            write_atomically(self.out / "results.csv", to_csv(whole.results).encode())
            self._folder.replace_report(report_files(whole.panels, whole.failures))
        return self.out / "report.html"

    def __repr__(self) -> str:
        return f"Study({len(self.runs)} runs, {len(self.failures)} failed). {self.finding}"

    def _repr_html_(self) -> str:
        from labelprobe.report.page import notebook_view

        return notebook_view(self.panels, self.failures)
