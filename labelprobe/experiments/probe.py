"""`probe`: the probes on stored runs, and new runs beside a leaking one: with a less reliable label, or repaired."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Unpack

from labelprobe.encoding.verdict import judge
from labelprobe.experiments.command import call
from labelprobe.experiments.executing import Machine, bars, describe, print_line
from labelprobe.experiments.plan import Planned, plan_beside
from labelprobe.experiments.study import Study, chosen_runs, with_controls
from labelprobe.models.classifier import Classifier, open_model
from labelprobe.notices import Notice, keeping_notices, log
from labelprobe.probing import PROBES, probe_names
from labelprobe.probing.bench import Bench
from labelprobe.probing.probe import Probe, ProbeKeywords, ProbeOptions, Unavailable
from labelprobe.report.panels import REPAIRED
from labelprobe.store.folder import Folder, write_atomically
from labelprobe.store.run import Run
from perturbations import InputError, Layout
from perturbations.sweeps import swept


@keeping_notices()
def probe(
    out: Study | str | Path,
    *,
    probes: Sequence[str] | None = None,
    cases: Iterable[int] | None = None,
    where: Mapping[str, Any] | None = None,
    every_seed: bool = False,
    reliability: Sequence[float] = (),
    repair: bool = False,
    progress: bool = True,
    **options: Unpack[ProbeKeywords],
) -> Study:
    """Probe stored runs beside their controls, and add the results to the report.

    Args:
        out: An output folder, or its Study.
        probes: Names of probes. By default all of them, unless `reliability` or `repair` asks for new runs.
        cases: The Cases to probe. Without this or `where`, each leaking layout's first seed is probed.
        where: Values of columns of the results, which pick the runs.
        every_seed: Probe all seeds of the chosen layouts, and not only the first.
        reliability: Train the leaking layouts again, with a label that is gold with each of these probabilities.
        repair: Train the leaking layouts again, with the smallest change that the verdict clears.
        progress: Whether to show progress.
        texts: How many texts each probe takes. By default 10 to 200, by the probe.
        split: The held-out split. By default test, or validation where there is no test.
        onset_steps: How many steps the `onset` probe takes again. By default 32.
        shots: The `induction` probe's demonstrations. By default two a class, up to 16, and at least one a class.
        heads: How many heads are in each of its sets, up to 16. By default as many as `ablation` names, or else 8.
        dtype: "float32" or "bfloat16". By default that in which the run was trained.
        model: Where the pretrained model is, if it has moved.
        device: "auto", "cpu", "cuda" or a numbered GPU.
        trust_remote_code: Whether code that comes with the model may run.

    Returns:
        The whole study, with any new runs.
    """
    study, checked = out if isinstance(out, Study) else Study(out), ProbeOptions.checked(options)
    names = probe_names(probes) if probes is not None or not (reliability or repair) else []
    columns = {**({} if cases is None else {"case": list(cases)}), **(where or {})}
    runs = chosen_runs(study, columns, every_seed=every_seed) if names else []
    planned = _follow_up_plans(study, columns, reliability, repair, checked)
    folder, asked = Folder(study.out), {"reliability": reliability or None, "repair": repair or None}
    asked["every_seed"] = every_seed or None
    command = call("probe", study.out.name, probes=probes, where=columns or None, **asked, **options)
    folder.describe(command)
    for name in names if len(names) < len(PROBES) else ():
        if not any(map(PROBES[name].applies, runs)):
            log.warning(Notice("probe-needs-reply" if PROBES[name].needs_reply else "probe-needs-label", probe=name))
    Machine(checked.device, progress=progress).train(planned, folder)
    probe_runs(with_controls(study, runs), names, checked, progress)
    folder.keep_notices(command)
    study = Study(study.out)
    study.write_report()
    return study


def probe_runs(
    runs: Sequence[Run], names: Sequence[str], options: ProbeOptions, progress: bool, given: Classifier | None = None
) -> None:
    """Each probe on each run, with progress. A `given` classifier stands in for the stored weights."""
    with bars(progress) as shown:
        task = shown.add_task("", total=len(runs) * len(names))
        for at, run in enumerate(runs, start=1):
            bench, started = Bench(run, options, given), monotonic()
            for name in names:
                shown.update(task, description=f"{describe(run.record)}: {name}")
                _attempt(bench, PROBES[name])
                shown.advance(task)
            print_line(shown, f"[{at}/{len(runs)}] {describe(run.record)}: probed in {monotonic() - started:.0f} s")


def _attempt(bench: Bench, probe: Probe) -> None:
    """Run a probe, or say and note why not. One that needs a label or a reply is passed over where there is none."""
    try:
        if probe.applies(bench.run):
            bench.table(probe)
    except Unavailable as reason:
        log.warning(Notice("probe-unavailable", run=describe(bench.run.record), probe=probe.name, reason=reason.notice))
        write_atomically(bench.skipped(probe.name), json.dumps(reason.notice.to_dict()).encode())


def _follow_up_plans(
    study: Study, columns: Mapping[str, Any], reliabilities: Sequence[float], repair: bool, options: ProbeOptions
) -> list[Planned]:
    """Every seed of the chosen runs is followed up. Unless `columns` say, Cases 0 and 1 stand for all Cases."""
    if not reliabilities and not repair:
        return []
    runs = [
        run
        for run in chosen_runs(study, columns, every_seed=True)
        if run.record.verdict.route in ("self", "attention") and run.record.fitting and run.spec.layout.reliability == 1
    ]
    if not runs:
        raise InputError("None of these runs is one that labelprobe trained with a leak. Train Case 1 first.")
    plain = [run for run in runs if run.spec.case in (0, 1, None) or columns.keys() & {"case", "layout", "run"}]
    planned = [item for run in plain or runs for item in _reliability_plans(run, reliabilities, options)]
    planned += [_repair_plan(run, options) for run in runs if repair]
    return list({item.plan.key: item for item in planned}.values())


def _reliability_plans(run: Run, reliabilities: Iterable[float], options: ProbeOptions) -> list[Planned]:
    """The run's layout at each reliability. Where that is one of the Cases, it is that Case."""
    return [_plan(run, options, layout=swept(run.spec.layout, "reliability", value)) for value in reliabilities]


def _repair_plan(run: Run, options: ProbeOptions) -> Planned:
    """Read before the label if the verdict clears that; otherwise train on the evaluation template."""
    layout = replace(run.spec.layout, name=run.spec.layout.name + REPAIRED)
    if run.spec.read_at == "last":
        moved = _plan(run, options, layout=layout, read_at="label")
        if judge(moved.plan.prompt).verdict == "safe":
            return moved
    return _plan(run, options, layout=Layout(layout.name, layout.eval, layout.eval), read_at=None)


def _plan(run: Run, options: ProbeOptions, **changes: object) -> Planned:
    pretrained = open_model(run, options.model, options.trust_remote_code)
    spec = run.spec.model_copy(update={**changes, "trust_remote_code": options.trust_remote_code})
    return plan_beside(run, pretrained, spec)
