"""Studies that train: `perturb`, `matrix` and `run`, from their arguments to a folder with its report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Literal, Unpack, cast

from labelprobe.data.loading import BUILT_IN, DataKeywords, Source, trainable_task, using_columns
from labelprobe.data.task import Task
from labelprobe.encoding.architectures import Architecture
from labelprobe.encoding.compiling import in_turns
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.encoding.replies import has_own_replies, with_own_replies
from labelprobe.experiments.command import call, reading_arguments
from labelprobe.experiments.continuing import FolderHistory
from labelprobe.experiments.designs import DataEntry, StudyFile, beside, matrix_specs, perturb_specs, read_study
from labelprobe.experiments.executing import Machine
from labelprobe.experiments.plan import Planned, plan_runs
from labelprobe.experiments.preview import Preview
from labelprobe.experiments.study import Study
from labelprobe.notices import Notice, keeping_notices, log, notices_so_far
from labelprobe.report.curves import choose_points
from labelprobe.report.statistics import seeds_notice
from labelprobe.spec import DEFAULT_MODEL, RunSpec, SettingKeywords
from labelprobe.store.folder import Folder
from labelprobe.store.record import Record, Tuning
from perturbations import InputError, Layout
from perturbations.errors import listing, option


class StudyKeywords(SettingKeywords, DataKeywords, total=False):
    """The settings of a study's runs, and how to read its data."""


def perturb(
    data: Any = None,
    *,
    model: str | Sequence[str] = DEFAULT_MODEL,
    head: str | None = None,
    strategies: Sequence[str] | None = None,
    cases: Iterable[int] | None = None,
    layouts: Sequence[Layout] = (),
    sweep: Mapping[str, Iterable[float]] | None = None,
    seeds: Iterable[int] = (42,),
    out: str | Path = "out",
    dry_run: bool = False,
    export: str | Path | None = None,
    device: str = "auto",
    together: int = 1,
    workers: int = 1,
    scheduler: str | None = None,
    client: Any = None,
    progress: bool = True,
    report_to: Literal["tensorboard"] | None = None,
    **options: Unpack[StudyKeywords],
) -> Study | Preview:
    """Train Cases 0-8, or your own layouts, beside the `excl` baseline, and write the report.

    Args:
        data: A Task, or anything that `load_task` reads. By default the built-in set.
        model: A Hub id or a folder, or several.
        head: "voc", "lab", "answer" or "both". By default "voc", or "answer" if a layout has a reply.
        strategies: Names such as "lab-dir-incl", in place of `head`. "incl" stands for all the layouts.
        cases: The Cases' numbers. By default all, or none if there are `layouts` or a `sweep`. Chats that are read
            with `answer_pattern` train on their own replies instead.
        layouts: Your own ways to write the label into the input, or into a reply.
        sweep: Values of "offset", "position", "reliability" or "coverage", at each of which the layouts are trained.
        seeds: Each layout is trained once for each.
        out: The output folder. Runs that it holds are not trained again.
        dry_run: Judge the inputs, and train nothing.
        export: Write the inputs to this folder, and train nothing.
        device: "cpu", or an accelerator such as "cuda", "cuda:1" or "mps". "auto" is one if there is any.
        together: How many LoRA fits train in one batch, to fill a GPU. It has not been timed on one.
        workers: How many processes train.
        scheduler, client: A running Dask cluster to train on, by its address or its client.
        progress: Show progress on standard error.
        report_to: "tensorboard" logs each fit to `OUT/tensorboard` as it trains.
        **options: The settings of RunSpec, such as `epochs`, `lr`, `method` and `train_per_class`, and the keywords
            of `load_task`, such as `text_column` and `label_column`.

    Returns:
        The Study of these runs, or with `dry_run` or `export` a Preview.
    """
    reading, settings = _reading_and_settings(options)
    seeds = list(seeds) if isinstance(seeds, Iterator) else seeds
    specs = perturb_specs(model, head, strategies, cases, layouts, seeds, settings, sweep)

    def for_own_replies(layout: Layout) -> list[RunSpec]:
        return perturb_specs(model, head, None, None, [layout], seeds, settings)

    is_open = cases is None and strategies is None and not (layouts or sweep) and head in (None, "answer")
    design = {"model": model, "head": head, "strategies": strategies, "cases": cases, "layouts": layouts or None}
    arguments = {**design, "sweep": sweep or None, "seeds": seeds, **settings}
    machine = Machine(device, workers, scheduler, client, progress, report_to, together)
    return _study_of_one_set(
        "perturb", arguments, data, reading, specs, machine, out, dry_run, export, for_own_replies if is_open else None
    )


def matrix(
    data: Any = None,
    *,
    model: str | Sequence[str] = DEFAULT_MODEL,
    head: str | None = None,
    strategies: Sequence[str] | None = None,
    seeds: Iterable[int] = (42,),
    out: str | Path = "out",
    dry_run: bool = False,
    export: str | Path | None = None,
    device: str = "auto",
    together: int = 1,
    workers: int = 1,
    scheduler: str | None = None,
    client: Any = None,
    progress: bool = True,
    report_to: Literal["tensorboard"] | None = None,
    **options: Unpack[StudyKeywords],
) -> Study | Preview:
    """Train the paper's eight strategies, each scored at its best checkpoint, and write the report.

    Args:
        data: A Task, or anything that `load_task` reads. By default the built-in set.
        model: A Hub id or a folder, or several.
        head: "both" (the default), or "lab", "voc" or "answer" for the four strategies of one head.
        strategies: Names such as "lab-dir-incl", in place of `head`.
        seeds: Each strategy is trained once for each.
        out, dry_run, export, device, together, workers, scheduler, client, progress, report_to, **options: As for
            `perturb`.

    Returns:
        The Study of these runs, or with `dry_run` or `export` a Preview.
    """
    reading, settings = _reading_and_settings(options)
    specs = matrix_specs(model, head, strategies, seeds, settings)
    arguments = {"model": model, "head": head, "strategies": strategies, "seeds": seeds} | settings
    machine = Machine(device, workers, scheduler, client, progress, report_to, together)
    return _study_of_one_set("matrix", arguments, data, reading, specs, machine, out, dry_run, export)


@keeping_notices()
def run(
    study: str | Path | Mapping[str, Any],
    *,
    model: str | Sequence[str] = (),
    data: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
    trust_remote_code: bool = False,
    out: str | Path = "out",
    dry_run: bool = False,
    device: str = "auto",
    together: int = 1,
    workers: int = 1,
    scheduler: str | None = None,
    client: Any = None,
    progress: bool = True,
    report_to: Literal["tensorboard"] | None = None,
) -> Study | Preview:
    """Carry out a study file, and write the report.

    Args:
        study: A TOML file, or a mapping with its keys. Settings go in it, under `settings`.
        model: One model or several, in place of the file's.
        data: Sources by the name of their data set, in place of the file's.
        only: The names of the data sets to run. By default all.
        trust_remote_code: Run code that comes with a model, which a study file cannot allow.
        out, dry_run, device, together, workers, scheduler, client, progress, report_to: As for `perturb`.

    Returns:
        The Study of these runs, or with `dry_run` a Preview.
    """
    file, folder = read_study(study), Path() if isinstance(study, Mapping) else Path(study).parent
    about = {"title": file.title, "published": file.published_figures(folder)}
    models, chosen = (list(map(str, [value] if isinstance(value, str | Path) else value)) for value in (model, only))
    machine, sources = Machine(device, workers, scheduler, client, progress, report_to, together), data or {}
    history = FolderHistory(out, None if dry_run else machine.dtype)
    seeds, searches = file.seeds[:1] if file.tuning == "first-seed" else file.seeds, []
    for name, entry in _data_sets(file, sources, chosen).items():
        try:
            if entry.source is None and name not in (*sources, BUILT_IN.stem):
                raise InputError(f"It has no source. Give one in the file, or by its name with {option('data')}.")
            specs = file.specs(entry, folder, models, trust_remote_code)
            source = sources.get(name, entry.source and beside(folder, entry.source))
            reading = entry.reading | {
                "also_eval": {key: beside(folder, path) for key, path in entry.also_eval.items()}
            }
            task = replace(_read(source, reading, _columns(specs)), name=name)
            if file.own_replies:
                if not has_own_replies(task):
                    raise InputError(
                        "own_replies needs chats or completions, with an answer_pattern in their [[data]]."
                    )
                task, replies = with_own_replies(task)
                specs = file.specs(entry, folder, models, trust_remote_code, replies)
            specs, arguments = _within_limits(specs) if models else specs, reading_arguments(source, entry.reading)
            searches.append(Search(task, specs, history, arguments, file.checked_grid(), seeds))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    if dry_run:
        return _preview(searches, machine, file.statistics.alpha)
    command = call("run", study, model=model or None, only=only or None)
    return _conduct(searches, history, machine, command, about | file.statistics.model_dump(exclude_unset=True))


class Search:
    """One data set's runs. With a grid, every point is tried on the tuning seeds, and each cell's winner on all.

    A cell is a spec apart from its seed and the grid's settings. `arguments` name the data on a command line.
    """

    def __init__(
        self,
        task: Task,
        specs: Sequence[RunSpec],
        history: FolderHistory,
        arguments: Sequence[str],
        grid: Mapping[str, tuple[Any, ...]],
        tuning_seeds: Sequence[int] = (),
    ) -> None:
        task = history.with_split(in_turns(task) if all(spec.chat_template for spec in specs) else task)
        if any(spec.label_in for spec in specs) and not any(_architecture(spec).has_target for spec in specs):
            raise InputError(f"{option('label_in')} is for an encoder-decoder, such as T5. Leave it out.")
        if any(spec.max_new_tokens for spec in specs) and not any(spec.generates for spec in specs):
            raise InputError(f"{option('max_new_tokens')} is for a reply, or for {option('score', 'generate')}.")
        self.may_round = not history.has_trained and any(spec.dtype == "auto" for spec in specs)
        specs = history.with_dtypes(specs)
        self.task, self.arguments, self.trials = task, arguments, list[Planned]()
        self.tuning = Tuning(grid=dict(grid), seeds=tuple(sorted(set(tuning_seeds))), trial=False) if grid else None
        points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        self.untuned = plan_runs(task, [spec.model_copy(update=points[0]) for spec in specs], self.tuning, arguments)
        if self.tuning:
            tried = [spec.model_copy(update=point) for spec in specs if spec.seed in tuning_seeds for point in points]
            self.trials = plan_runs(task, tried, self.tuning.model_copy(update={"trial": True}))

    def winners(self, trials: Sequence[Record]) -> list[Planned]:
        """The runs to report. A cell whose trials all failed has none."""
        if self.tuning is None:
            return self.untuned
        chosen = choose_points(trials)
        cells = [(plan.spec, plan.condition("seed")) for plan, *_ in self.untuned]
        specs = [spec.model_copy(update=chosen[cell]) for spec, cell in cells if cell in chosen]
        planned = plan_runs(self.task, specs, self.tuning, self.arguments)
        # Each layout is tuned for itself, so it is held against the winner among the excl runs.
        excl = {plan.condition("layout", "read_at"): plan.key for plan, *_ in planned if plan.spec.is_baseline}
        baselines = [excl.get(plan.condition("layout", "read_at"), plan.baseline) for plan, *_ in planned]
        return [
            item._replace(plan=item.plan.model_copy(update={"baseline": key}))
            for item, key in zip(planned, baselines, strict=True)
        ]


def _architecture(spec: RunSpec) -> Architecture:
    return open_pretrained(spec.model, spec.trust_remote_code).architecture


def _reading_and_settings(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    reading = {name: value for name, value in options.items() if name in DataKeywords.__optional_keys__}
    return reading, {name: value for name, value in options.items() if name not in reading}


@keeping_notices()
def _study_of_one_set(
    function: str,
    arguments: Mapping[str, Any],
    data: Any,
    reading: Mapping[str, Any],
    specs: list[RunSpec],
    machine: Machine,
    out: str | Path,
    dry_run: bool,
    export: str | Path | None,
    for_own_replies: Callable[[Layout], list[RunSpec]] | None = None,
) -> Study | Preview:
    """`function` and its `arguments` are the call that the report names.

    `for_own_replies` gives the runs that take the place of `specs` if the data has replies that the models can learn.
    """
    if isinstance(data, Task) and reading:
        raise InputError(
            f"{next(iter(reading))}= says how to read data, and a Task is read already. Give it to load_task."
        )
    task = _read(data, reading, _columns(specs))
    if for_own_replies and has_own_replies(task) and all(_architecture(spec).generates for spec in specs):
        task, layout = with_own_replies(task)
        specs = for_own_replies(layout)
        log.info(Notice("own-replies", reply=layout.reply))
    trains = not dry_run and export is None
    history = FolderHistory(out, machine.dtype if trains else None)
    search = Search(task, specs, history, reading_arguments(data, reading), grid={})
    if trains:
        command = call(function, task.name, **arguments, **{**reading, "also_eval": None})
        return _conduct([search], history, machine, command, about={})
    preview = _preview([search], machine, history.alpha)
    if export is not None:
        log.info(Notice("inputs-exported", files=len(preview.export(export)), folder=str(export)))
    return preview


def _preview(searches: Sequence[Search], machine: Machine, alpha: float) -> Preview:
    """Until a grid has run, its first point stands in for each winner."""
    _log_notices(searches, alpha)
    planned = [item for search in searches for item in (*search.untuned, *search.trials)]
    return Preview(planned, machine.device, any(search.may_round for search in searches))


def _conduct(
    searches: Sequence[Search], history: FolderHistory, machine: Machine, command: str, about: Mapping[str, Any]
) -> Study:
    _log_notices(searches, about.get("alpha", history.alpha))
    folder = Folder(history.out, create=True)
    folder.describe(command, dtypes=history.dtypes, **about)
    trials = machine.train([item for search in searches for item in search.trials], folder)
    tried = [folder.run(key).record for key in trials if folder.has(key)]
    winners = machine.train([item for search in searches for item in search.winners(tried)], folder)

    study = Study(folder.path, {*trials, *winners})
    if study.failures:
        log.warning(Notice("runs-failed", failed=len(study.failures), runs=len(trials) + len(winners)))
    if study.other_runs:
        log.warning(Notice("other-runs-in-report", runs=study.other_runs, out=str(history.out)))
    if not folder.report_is_current():
        folder.keep_notices(command)
        study.write_report(progress=machine.progress)
    return study


def _log_notices(searches: Sequence[Search], alpha: float) -> None:
    """Each one once. Those of the data were logged as it was read."""
    logged = set(notices_so_far(*(notice for search in searches for notice in search.task.notices)))
    plans = [item.plan for search in searches for item in search.untuned]
    for notice in dict.fromkeys(notice for plan in plans for notice in plan.notices if notice not in logged):
        log.warning(notice)
    if too_few := seeds_notice(plans, alpha):
        log.warning(too_few)


def _data_sets(file: StudyFile, sources: Mapping[str, Any], only: Sequence[str]) -> dict[str, DataEntry]:
    names = [entry.name or Path(entry.source or BUILT_IN).stem for entry in file.data]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two data sets are called "{repeated[0]}". Give each [[data]] a name of its own.')
    if unknown := [name for name in (*sources, *only) if name not in names]:
        raise InputError(f"The study has no data set {listing(unknown)}, only {listing(names, len(names))}.")
    return {name: entry for name, entry in zip(names, file.data, strict=True) if not only or name in only}


def _columns(specs: Sequence[RunSpec]) -> set[str]:
    return {column for spec in specs for column in spec.layout.columns}


def _read(source: Any, reading: Mapping[str, Any], named: set[str]) -> Task:
    """As `load_task`, but a column that a layout has `named` is not said to be unused. A Task is read already."""
    if isinstance(source, Task):
        return using_columns(source, named)
    task = trainable_task(Source(BUILT_IN if source is None else source, cast(DataKeywords, dict(reading))))
    task = using_columns(task, named)
    for notice in task.notices:
        log.warning(notice)
    return task


def _within_limits(specs: list[RunSpec]) -> list[RunSpec]:
    """A model that stands in for the file's own may take shorter inputs."""
    for model, trusted in {spec.model: spec.trust_remote_code for spec in specs if spec.max_length}.items():
        limit = open_pretrained(model, trusted).max_length
        over = [spec for spec in specs if limit and spec.model == model and (spec.max_length or 0) > limit]
        if over:
            log.warning(Notice("model-limit-stands-in", model=model, limit=limit))
            specs = [spec.model_copy(update={"max_length": limit}) if spec in over else spec for spec in specs]
    return specs
