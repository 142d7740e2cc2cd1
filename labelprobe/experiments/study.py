"""Study: finished runs, their results and their report."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from rich.console import Console
from rich.text import Text

from labelprobe.pages.rendering import TextTable, to_csv
from labelprobe.report import statistics as pairs
from labelprobe.report.curves import tuning_table
from labelprobe.report.narrator import conclude
from labelprobe.report.panels import Panel, in_reading_order, make_panels
from labelprobe.report.statistics import PairedTests
from labelprobe.report.tables import study_tables
from labelprobe.store.folder import Folder, write_atomically
from labelprobe.store.record import About, Record
from labelprobe.store.results import results_table
from labelprobe.store.run import Run
from perturbations import InputError
from perturbations.errors import listing
from perturbations.forms import is_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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

    def plot(
        self,
        figure: str = "scores",
        *,
        ax: "Axes | None" = None,
        figsize: tuple[float, float] | None = None,
        title: str | None = None,
        style: Literal["report", "paper"] = "report",
        **columns: Any,
    ) -> "Figure":
        """One of the report's figures.

        Args:
            figure: Its name, such as "scores", "alignment" or "sweep".
            ax: Matplotlib axes to draw in.
            figsize: Its width and height in inches.
            title: In place of its question; "" for none.
            style: "paper" fits a column of a paper.
            **columns: Where there is one for each set-up, values that choose it, as for `select`.
        """
        from labelprobe.report.charts import find_chart

        return find_chart(self.select(**columns).panels, figure).draw(ax=ax, figsize=figsize, title=title, style=style)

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


class Study(RunSet):
    """The runs in an output folder, or those of them with the given keys."""

    def __init__(self, out: str | Path, keys: Collection[str] | None = None) -> None:
        self._folder = Folder(out)
        self.out = self._folder.path
        everything = self._folder.runs()
        stored = [run for run in everything if not run.record.is_trial]
        self._trials = [run.record for run in everything if run.record.is_trial and (keys is None or run.key in keys)]
        self._stored = {run.key: run.record for run in stored}
        self.runs = in_reading_order([run for run in stored if keys is None or run.key in keys])
        self.failures = [failure for failure in self._folder.failures() if keys is None or failure["run"] in keys]
        self.other_runs = len(stored) - len(self.runs)

    def write_report(self, alpha: float | None = None, margin: float | None = None, progress: bool = False) -> Path:
        """Write results.csv, figures/, tables/ and report.html for all the runs now in the folder.

        `alpha` and `margin` are those of the statistical tests, and stay set. `progress` shows a line meanwhile.
        """
        from labelprobe.report.charts import ReportFiles
        from labelprobe.report.page import render_report

        if levels := checked_levels(alpha, margin):
            self._folder.describe(None, **levels)
        with self._folder.lock("report"), _report_status(progress) as tell:
            sources = self._folder.report_sources()
            whole, files = Study(self.out), ReportFiles(self.out, self._folder.drawn(), tell)
            write_atomically(self.out / "results.csv", to_csv(whole.results).encode())
            page = render_report(whole.panels, whole.failures, whole.about, whole.tuning, files)
            self._folder.replace_report(files.new, files.stamps)
            write_atomically(self.out / "report.html", page.encode())
            self._folder.note_report(sources)
        return self.out / "report.html"

    def __repr__(self) -> str:
        return f"Study({len(self.runs)} runs, {len(self.failures)} failed). {self.finding}"


@contextmanager
def _report_status(show: bool) -> Iterator[Callable[[str], None] | None]:
    """A terminal's line names each figure as it is drawn. A log gets one line."""
    console = Console(stderr=True, markup=False, highlight=False)
    if show and console.is_terminal:
        with console.status("Writing the report") as status:
            yield lambda figure: status.update(Text(f"Writing the report, {figure}"))
        return
    if show and not console.is_jupyter:
        console.print("Writing the report.")
    yield None


def load_study(out: str | Path) -> Study:
    """Open every run in an output folder. No model is loaded.

    Args:
        out: A folder that `perturb`, `matrix`, `run` or `examine` wrote, in this release or an earlier one.
    """
    return Study(out)


def load_run(folder: str | Path) -> Run:
    """Open one run. No model is loaded.

    Args:
        folder: One of the folders in `OUT/runs`.
    """
    return Run(folder)


def chosen_runs(study: Study, columns: Mapping[str, Any], every_seed: bool) -> list[Run]:
    """The runs with these values. Unless they name layouts, only those that leak every time or reason first."""
    keys = {run.key for run in study.select(**columns)}
    if not keys:
        wanted = ", ".join(f"{name}={value!r}" for name, value in columns.items())
        raise InputError(f"No run has {wanted}." if columns else f"{study.out} holds no finished run.")
    seeds = [[run for run in variant.runs if run.key in keys] for panel in study.panels for variant in panel.variants]
    runs = [run for variant in seeds for run in (variant if every_seed or "seed" in columns else variant[:1])]
    if columns.keys() & {"case", "layout", "run", "verdict"}:
        return runs
    leaking = [run for run in runs if (v := run.record.verdict).verdict == "leak" or v.route or run.record.marking]
    return [run for run in leaking if run.spec.layout.reliability == 1] or runs


def with_controls(study: Study, runs: Sequence[Run]) -> list[Run]:
    """Add each run's `excl` baseline and its template with a random label, where the study has them."""
    keys = {run.key for run in runs} | {run.record.baseline for run in runs}
    templates = {_template(run) for run in runs}
    return [
        run
        for run in study.runs
        if run.key in keys or (run.spec.layout.reliability == 0 and _template(run) in templates)
    ]


def _template(run: Run) -> tuple[str, str]:
    return run.record.condition("layout"), run.spec.layout.train
