"""New runs beside a leaking one: with a less reliable label, and with the leak repaired."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from labelprobe.encoding.verdict import judge
from labelprobe.experiments.plan import Planned, plan_beside
from labelprobe.experiments.study import Study, chosen_runs
from labelprobe.models.classifier import open_model
from labelprobe.probes.deeper.probe import ProbeOptions
from labelprobe.report.narrator import REPAIRED
from labelprobe.store.run import Run
from perturbations import CASES, InputError, Layout


def follow_up_plans(
    study: Study, columns: Mapping[str, Any], reliabilities: Sequence[float], repair: bool, options: ProbeOptions
) -> list[Planned]:
    """Every seed of the chosen runs is followed up. Unless `columns` say, Cases 0 and 1 stand for all Cases."""
    if not reliabilities and not repair:
        return []
    runs = [
        run
        for run in chosen_runs(study, columns, every_seed=True)
        if run.record.verdict.route and run.record.fitting and run.spec.layout.reliability == 1
    ]
    if not runs:
        raise InputError("None of these runs is one that labelprobe trained with a leak. Train Case 1 first.")
    plain = [run for run in runs if run.spec.case in (0, 1, None) or columns.keys() & {"case", "layout", "run"}]
    planned = [item for run in plain or runs for item in _reliability_plans(run, reliabilities, options)]
    planned += [_repair_plan(run, options) for run in runs if repair]
    return list({item.plan.key: item for item in planned}.values())


def _reliability_plans(run: Run, reliabilities: Iterable[float], options: ProbeOptions) -> list[Planned]:
    """The run's layout at each reliability. Where that is one of the Cases, it is that Case."""
    layout, layouts = run.spec.layout, []
    for reliability in reliabilities:
        varied = replace(layout, reliability=reliability)
        same = [known for known in (layout, *CASES) if replace(known, name=layout.name) == varied]
        layouts.append(same[0] if same else replace(varied, name=f"{layout.name}-r{varied.reliability:g}"))
    return [_plan(run, options, layout=layout) for layout in layouts]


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
