"""Study: finished runs, their results and their report."""

from collections.abc import Collection
from pathlib import Path

from labelprobe.analysis.panels import in_reading_order
from labelprobe.report.formats import to_csv
from labelprobe.store.folder import Folder, write_atomically
from labelprobe.studies.run_set import RunSet, checked_levels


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

    def write_report(self, alpha: float | None = None, margin: float | None = None) -> Path:
        """Write results.csv, figures/, tables/ and report.html for all the runs now in the folder.

        `alpha` and `margin` are those of the statistical tests, and stay set.
        """
        from labelprobe.report.files import ReportFiles
        from labelprobe.report.page import render_report

        if levels := checked_levels(alpha, margin):
            self._folder.describe(None, **levels)
        with self._folder.lock("report"):
            whole, files = Study(self.out), ReportFiles(self.out, self._folder.drawn())
            write_atomically(self.out / "results.csv", to_csv(whole.results).encode())
            page = render_report(whole.panels, whole.failures, whole.about, whole.tuning, files)
            self._folder.replace_report(files.new, files.stamps)
            write_atomically(self.out / "report.html", page.encode())
        return self.out / "report.html"

    def __repr__(self) -> str:
        return f"Study({len(self.runs)} runs, {len(self.failures)} failed). {self.finding}"
