"""What a marker costs, and how a model was cured of it: each as one page, and in a notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from labelprobe.examining.results import Proof, Repair
from labelprobe.plots.scores import plot_conditions
from labelprobe.report.downloads import data_address, embed_figure, embed_picture, embed_table
from labelprobe.report.rendering import TextTable, fixed_text, render
from labelprobe.report.tables import conditions_frame, conditions_table
from labelprobe.store.conditions import Conditions, evidence
from labelprobe.store.folder import write_atomically

TONES = {"collapsed": "leak", "degraded": "leak", "not cured": "leak", "cured": "safe", "marker-free": "safe"}
SCORES = "Scores with and without the marker"


class _Account(NamedTuple):
    """`points` follow the headline, each under its name. `method` says how the figures came about."""

    title: str
    tone: str
    headline: str
    points: Mapping[str, str]
    models: Mapping[str, Conditions]
    tables: Mapping[str, TextTable]
    method: str
    notices: tuple[str, ...]

    @property
    def details(self) -> dict[str, str]:
        return {name: evidence(own) for name, own in self.models.items()}

    @property
    def scores(self) -> pd.DataFrame:
        return conditions_frame(self.models)


def write_proof(proof: Proof, folder: Path) -> Path:
    return _write(_of_proof(proof), folder / "proof.html")


def proof_html(proof: Proof) -> str:
    return _html(_of_proof(proof))


def write_repair(repair: Repair, folder: Path) -> Path:
    return _write(_of_repair(repair), folder / "repair.html")


def repair_html(repair: Repair) -> str:
    return _html(_of_repair(repair))


def _of_proof(proof: Proof) -> _Account:
    models = {"trained on the data as it is": proof.as_is, "trained on the mended data": proof.mended}
    again = "This one did not learn it with its own layer, so that run was set aside and made again. " * proof.repeated
    method = (
        f"{proof.model} was trained twice, for {proof.steps:,} steps on {proof.rows:,} examples each: once with the "
        "marker and once without. The last layer is fitted to those examples first, if they hold every class, "
        f"except for a decoder that learns a marker which is hardly ever wrong. {again}"
        f"It took {proof.seconds:,.0f} s in all. A short run is a forecast of a full one, and there is one "
        "run of each, so the intervals leave out the luck of training."
    )
    tone = TONES.get(proof.outcome) or _tone(proof.as_is) * (proof.outcome == "held")
    tables = {"conditions": conditions_table(models, proof.scored_on, SCORES)}
    points = {
        "The marker": f"This is {proof.marker}.",
        "The scores": proof.details,
        "Why the mended model leans": proof.why_mended_leans,
        "What to do": proof.advice,
    }
    return _Account("What the marker costs", tone, proof.headline, points, models, tables, method, proof.notices)


def _of_repair(repair: Repair) -> _Account:
    every = {"before": repair.before, "after": repair.after if repair.method else None, "retrained": repair.retrained}
    models = {name: own for name, own in every.items() if own}
    seconds = {"after": repair.seconds, "retrained": repair.retraining_seconds}
    tables = {"conditions": conditions_table(models, repair.split, SCORES, seconds)}
    method = f"Every model is scored by its {repair.scored_by}, on rows that it was not trained on."
    if repair.method:
        method += (
            " Training went on until validation rows stopped gaining, which took "
            f"{repair.seconds:,.0f} s. The model was then saved, loaded again and scored."
        )
    tone, title = TONES.get(repair.outcome) or _tone(repair.before), f"Repair of {repair.model}"
    points = {"The marker": f"This is {repair.marker}.", "The scores": repair.details, "What to do": repair.advice}
    return _Account(title, tone, repair.headline, points, models, tables, method, repair.notices)


def _tone(own: Conditions) -> str:
    return {"leans": "suspect", "does not lean": "safe"}.get(own.leaning, "")


def _write(account: _Account, path: Path) -> Path:
    explained, tables = list[str](), []
    for name, table in account.tables.items():
        new = [term for term in ("marker", *table.header) if term in fixed_text("terms") and term not in explained]
        explained += new
        tables.append(embed_table(name, table, new))
    heading, caption = fixed_text("captions")["conditions"]
    figure = embed_figure("marker-scores", heading, caption, plot_conditions(account.scores), account.scores)
    figure = figure._replace(narrow=embed_picture(plot_conditions(account.scores, narrow=True)))
    write_atomically(path, render("marker.html", account=account, shown=figure, tables=tables).encode())
    return path


def _html(account: _Account) -> str:
    image = data_address(plot_conditions(account.scores).png(dpi=85))
    return render("marker_notebook.html", account=account, image=image)
