"""What can be asked of finished runs, be they a whole study or some of it."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from labelprobe.analysis import pairs
from labelprobe.analysis.conclusions import conclude
from labelprobe.analysis.differences import PairedTests
from labelprobe.analysis.panels import Panel, make_panels
from labelprobe.analysis.results import results_table
from labelprobe.analysis.selection import tuning_table
from labelprobe.report.formats import TextTable
from labelprobe.report.study_tables import study_tables
from labelprobe.store.folder import Folder
from labelprobe.store.record import About, Record
from labelprobe.store.run import Run
from perturbations import InputError
from perturbations.errors import listing
from perturbations.forms import is_number

if TYPE_CHECKING:
    from labelprobe.plots.style import Figure

Choice = str | int | Mapping[str, Any]


class RunSet:
    """`_stored` has every run of the folder by key, since a baseline need not be among `runs`."""

    runs: list[Run]
    failures: list[dict[str, str | int]]
    _folder: Folder
    _stored: dict[str, Record]
    _trials: list[Record]

    @property
    def results(self) -> pd.DataFrame:
        """A row for each run and split, with the columns of results.csv."""
        return results_table([run.record for run in self.runs], self._stored)

    @property
    def tuning(self) -> pd.DataFrame:
        """Each point of each grid, with its validation score and whether it was chosen."""
        return tuning_table(self._trials)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The numbers in `OUT/tables`, by name."""
        return {name: table.data for name, table in study_tables(self.panels, self.about, self.tuning).items()}

    @property
    def about(self) -> About:
        return self._folder.about()

    @property
    def finding(self) -> str:
        """What happened, what it costs and what to do."""
        return str(conclude(self.panels))

    @cached_property
    def panels(self) -> list[Panel]:
        return make_panels(self.runs, self.results)

    def table(self, name: str = "summary", alpha: float | None = None, margin: float | None = None) -> TextTable:
        """One of `tables` as the report shows it, with `latex()`, `markdown()`, `csv()` and `frame`."""
        tables = study_tables(self.panels, self.about.model_copy(update=checked_levels(alpha, margin)), self.tuning)
        if name not in tables:
            raise InputError(f'These runs have no table "{name}". They have {listing(tables, len(tables)) or "none"}.')
        return tables[name]

    def compare(
        self,
        a: Choice,
        b: Choice,
        split: str | None = None,
        metric: str = "macro_f1",
        alpha: float | None = None,
        margin: float | None = None,
    ) -> pd.DataFrame:
        """`a` less `b`, paired by seed, with its interval and reading: a row for each set-up that has both.

        Each is a layout's name, a Case's number, a strategy, or columns as for `select`.
        """
        about = self.about.model_copy(update=checked_levels(alpha, margin))
        return pairs.compare(self._side(a), self._side(b), PairedTests(about.alpha, about.margin), split, metric)

    def select(self, **columns: Any) -> "Selection":
        """The runs with these values in `results`. A list stands for any of its values.

        They come as a list, which also has `results`, `tables`, `finding` and the rest, for those runs alone.
        """
        table = self.results
        if unknown := [name for name in columns if name not in table]:
            raise InputError(f"The results have no column {listing(unknown)}.")
        for name, value in columns.items():
            wanted = value if isinstance(value, list | tuple | range) else [value]
            if pd.api.types.is_bool_dtype(table[name]):
                wanted = [str(item).lower() == "true" for item in wanted]
            elif pd.api.types.is_numeric_dtype(table[name]):
                wanted = [float(item) if isinstance(item, str) and is_number(item) else item for item in wanted]
            table = table[table[name].isin(wanted) | (table[name].isna() & (None in wanted))]
        keys = set(table.run)
        return Selection([run for run in self.runs if run.key in keys], self)

    def get(self, **columns: Any) -> Run:
        """The one run with these values in `results`, such as `get(case=8, head="voc")`."""
        runs = self.select(**columns)
        if len(runs) == 1:
            return runs[0]
        if not runs:
            raise InputError(f"No run has {', '.join(f'{name}={value!r}' for name, value in columns.items())}.")
        table = results_table([run.record for run in runs], self._stored)
        settings = [*type(runs[0].spec).model_fields, "template", "data_fingerprint", "tuned"]
        differing = [name for name in settings if table[name].nunique(dropna=False) > 1]
        raise InputError(f"{len(runs)} runs match. Choose one by {listing(differing or ['run'])}.")

    def plot(self, figure: str = "scores", **columns: Any) -> "Figure":
        """One of the report's figures. Where there is one for each set-up, choose by `columns` as in `select`."""
        from labelprobe.report.charts import PLOTS, panel_charts, score_chart, study_charts

        if figure not in PLOTS:
            raise InputError(f'There is no figure "{figure}". Choose from {listing(PLOTS, len(PLOTS))}.')
        panels = self.select(**columns).panels
        charts = [chart for chart in study_charts(panels) if chart.kind == figure]
        for panel in panels:
            own = (
                {"scores": score_chart(panel)} if figure in ("scores", "convergence", "scale") else panel_charts(panel)
            )
            charts += [own[figure]] if figure in own else []
        if not charts:
            raise InputError(f"These runs have no {figure} figure.")
        if len(charts) > 1:
            subjects = listing(chart.subject for chart in charts)
            raise InputError(f'There is a {figure} figure for each of {subjects}. Choose one, as with head="voc".')
        return charts[0].draw()

    def _side(self, choice: Choice) -> pairs.Compared:
        if not isinstance(choice, Mapping):
            return pairs.named(self.panels, choice)
        keys = {run.key for run in self.select(**choice)}
        chosen = [(p, v) for p in self.panels for v in p.variants if any(run.key in keys for run in v.runs)]
        if any(run.key not in keys for _, variant in chosen for run in variant.runs):
            raise InputError("compare pairs all the seeds. To leave some out, use select(seed=[...]).compare(a, b).")
        return chosen

    def _repr_html_(self) -> str:
        from labelprobe.report.page import notebook_view

        return notebook_view(self.panels, self.failures, self.about)


class Selection(list[Run], RunSet):
    """A list of runs. Its results and tables cover the runs that it was made with."""

    def __init__(self, runs: list[Run], source: RunSet) -> None:
        super().__init__(runs)
        self.runs, self.failures, self._folder, self._stored = runs, [], source._folder, source._stored
        cells = {run.record.condition("seed") for run in runs}
        self._trials = [trial for trial in source._trials if trial.condition("seed") in cells]


def checked_levels(alpha: float | None, margin: float | None) -> dict[str, float]:
    """Those of the tests' levels that were given."""
    levels = {name: value for name, value in (("alpha", alpha), ("margin", margin)) if value is not None}
    if not all(0 < value < 1 for value in levels.values()):
        raise InputError("alpha and margin are fractions between 0 and 1. A margin of 0.02 is two points.")
    return levels
