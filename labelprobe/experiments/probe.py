"""`probe`: the deeper probes, and the runs that follow up a leak."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from labelprobe.experiments.command import call
from labelprobe.experiments.conducting import Machine
from labelprobe.experiments.study import Study, chosen_runs, with_controls
from labelprobe.notices import keeping_notices
from labelprobe.probes.deeper import probe_names
from labelprobe.probes.deeper.probe import ProbeOptions
from labelprobe.store.folder import Folder


@keeping_notices()
def probe(
    out: Study | str | Path,
    *,
    probes: Sequence[str] | None = None,
    cases: Iterable[int] | None = None,
    where: Mapping[str, Any] | None = None,
    reliability: Sequence[float] = (),
    repair: bool = False,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Probe stored runs beside their controls, and add the results to the report.

    Without `cases` or `where` (columns of the results), it takes each leaking layout's first seed.
    Without `probes` it runs them all, unless `reliability` or `repair` asks for new runs.
    `options` are `texts`, `split`, `onset_steps`, `model`, `device` and `trust_remote_code`.
    """
    study, checked = out if isinstance(out, Study) else Study(out), ProbeOptions.checked(options)
    names = probe_names(probes) if probes is not None or not (reliability or repair) else []
    columns = {**({} if cases is None else {"case": list(cases)}), **(where or {})}
    runs = chosen_runs(study, columns, every_seed=False) if names else []
    from labelprobe.experiments.follow_ups import follow_up_plans
    from labelprobe.experiments.probing import probe_runs

    planned = follow_up_plans(study, columns, reliability, repair, checked)
    folder, asked = Folder(study.out), {"reliability": reliability or None, "repair": repair or None}
    command = call("probe", study.out.name, probes=probes, where=columns or None, **asked, **options)
    folder.describe(command)
    Machine(checked.device, progress=progress).train(planned, folder)
    probe_runs(with_controls(study, runs), names, checked, progress)
    folder.keep_notices(command)
    study = Study(study.out)
    study.write_report()
    return study
