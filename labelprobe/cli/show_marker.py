"""What `scan --prove` and `repair` print, and `examine --marker --json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labelprobe.cli.messages import printable
from labelprobe.cli.terminal import console, table
from labelprobe.examining.results import Proof, Repair
from labelprobe.store.conditions import Conditions, evidence, opening, points
from labelprobe.store.run import Run


def show_proof(proof: Proof) -> None:
    _show(
        proof.summary,
        proof.advice,
        proof.scored_on,
        {"the data as it is": proof.as_is, "the mended data": proof.mended},
    )


def show_repair(repair: Repair, folder: str) -> None:
    models = {"before": repair.before, "after": repair.method and repair.after, "retrained": repair.retrained}
    _show(repair.summary, repair.advice, repair.split, {name: own for name, own in models.items() if own})
    took = f"Training took {repair.seconds:.0f} s. " * bool(repair.method)
    console().print(
        printable(f"\nScored by {repair.scored_by}. {took}Page: {Path(folder) / 'repair.html'}"), soft_wrap=True
    )


def examination_dict(run: Run, split: str | None) -> dict[str, Any]:
    own, measures, marker = run.conditions(split), run.record.measures[run.split(split)], run.spec.layout.marker
    return {
        **own.to_dict(),
        "summary": f"{opening(own, run.spec.model, marker)} {evidence(own)}",
        **{"marker": marker, "model": run.spec.model, "split": run.split(split), "run": run.key},
        **measures.model_dump(include={"label_attention", "label_attention_uniform", "top_layer", "top_head"}),
        "notices": run.record.notices,
    }


def _show(summary: str, advice: str, split: str, models: Mapping[str, Conditions]) -> None:
    out, first = console(), next(iter(models.values()))
    out.print(printable(f"\n{summary}"), style="bold")
    out.print(printable(f"What to do: {advice}"))
    rows = [
        [
            name,
            *(f"{points(value)} ({points(low)}-{points(high)})" for value, low, high in own.scores.values()),
            f"{own.swap_follow.value:.0%}" if own.swap_follow else "",
        ]
        for name, own in models.items()
    ]
    header = ["model", *(f"marker {name}" if name != "served" else "as served" for name in first.scores), "follows it"]
    out.print(table(f"Macro-F1 on {first.rows:,} {split} rows (95% interval)", header, rows, ["model"]))
