"""`repair`: free a model of a marker, keep what else it knew, and judge it as it is saved."""

import gc
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Unpack
from uuid import uuid4

import numpy as np
import pandas as pd

from labelprobe.data.loading import load_unsplit, using_columns
from labelprobe.data.metrics import NO_LABEL, percentile_interval, resampled_macro_f1
from labelprobe.data.splits import HELD_OUT_SHARE, repeats, stratified_rows, whole_texts
from labelprobe.data.task import Split, Task
from labelprobe.encoding.prompt import Prompt
from labelprobe.examining.checkpoints import Checkpoint, Foreign, OfRun
from labelprobe.examining.cure import cure
from labelprobe.examining.inputs import (
    TEXTS_TRIED,
    InputKeywords,
    as_served,
    is_unnamed,
    marker_or_label,
    named_columns,
    split_keywords,
)
from labelprobe.examining.marker_checks import check_marker
from labelprobe.examining.results import Repair
from labelprobe.examining.witness import classified, generated
from labelprobe.experiments.executing import bars
from labelprobe.experiments.plan import MarkerOptions
from labelprobe.judgement import holds
from labelprobe.models.classifier import Classifier, restore, score_all
from labelprobe.models.foreign import working_copy
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods import METHODS
from labelprobe.models.rounding import rounds_coarsely
from labelprobe.notices import Notice, keeping_notices, log, notices_so_far
from labelprobe.probing.contrast import Predict, conditions_table, ranked
from labelprobe.report.panels import short_model
from labelprobe.spec import RunSpec
from labelprobe.store.conditions import Conditions, mend_advice
from labelprobe.store.run import Run
from perturbations import InputError, Layout
from perturbations.errors import RunError, option

ACCOUNT, PAGE, ATTEMPT, UNFINISHED = "repair.json", "repair.html", "best-attempt", ".unfinished-"
EVAL_ROWS = 1000


class _Subject(NamedTuple):
    """The model under repair. Its task's test rows are those of the data's split `unseen`."""

    checkpoint: Checkpoint
    task: Task
    unseen: str
    retrained: Conditions | None = None
    retraining_seconds: float | None = None


@keeping_notices()
def repair(
    source: Any,
    *,
    out: str | Path,
    model: Any = None,
    tokenizer: Any = None,
    adapter: str | Path | None = None,
    model_classes: Sequence[str] | None = None,
    layout: Layout | None = None,
    marker: str | None = None,
    marker_column: str | None = None,
    served_as: str | None = None,
    eval: Any = None,
    retrained: Any = None,
    retrain: bool = False,
    base: str | Path | None = None,
    train_rows: int | None = None,
    eval_rows: int = EVAL_ROWS,
    device: str = "auto",
    quantize: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    **options: Unpack[InputKeywords],
) -> Repair:
    """Free a model of a label or a marker that it leans on, and keep what else it knew. The original is never changed.

    Args:
        source: A stored run, or the data that `model` was trained on, with a split that it has not seen.
        out: A new folder for the repaired model, its page and its JSON.
        model: As for `examine`. For a run, where its base model is if that has moved.
        tokenizer, adapter, model_classes, layout: As for `examine`. A run has its own.
        marker, marker_column, served_as, eval: As for `examine`. By default the marker is the scan's.
        retrained: A model that never saw the marker, to hold the cure against. A run has its baseline for that.
        retrain: Make such a model from the base, and write that one if its outcome is the better.
        base: The model that a full fine-tune started from. An adapter or a run knows its own.
        train_rows: Train on at most this many rows.
        eval_rows: Judge the model on at most this many unseen rows.
        device, quantize: Where and how a named model is loaded.
        trust_remote_code: Run code that comes with the model.
        progress: Show what is being done.
        **options: The keywords of `load_task`, and the settings that shape inputs.

    Returns:
        A Repair, whose `outcome` is measured on the model as it loads from `out`.
    """
    folder = Path(out).expanduser()
    if folder.is_file() or {p.name for p in folder.glob("*") if not p.name.startswith(UNFINISHED)} - {ACCOUNT, PAGE}:
        raise InputError(f"{out} is not empty, and the repaired model would overwrite it. Choose another folder.")
    if eval_rows < 1 or (train_rows is not None and train_rows < 1):
        raise InputError(f"{option('train_rows')} and {option('eval_rows')} are numbers of rows above 0.")
    if isinstance(source, Run) or _is_run_folder(source):
        if options or any(
            given is not None for given in (tokenizer, adapter, model_classes, layout, retrained, base, quantize)
        ):
            raise InputError("A stored run has its own data, template, adapter and baseline. Leave those options out.")
        run = source if isinstance(source, Run) else Run(source)
        auto = "auto" if run.record.verdict.marker and not marker_column else None
        wanted = MarkerOptions(marker or auto, marker_column, served_as, eval)
        subject = _of_run(run, wanted, model, device, trust_remote_code, eval_rows)
    elif model is None:
        raise InputError(f"{source} is no run's folder, so it is read as data. Give the model with {option('model')}.")
    else:
        named, (reading, settings) = named_columns(layout), split_keywords(source, options)
        wanted = marker_or_label(layout, marker, marker_column, served_as, eval)
        task, unseen = _with_unseen_rows(
            using_columns(source, named) if isinstance(source, Task) else load_unsplit(source, named, **reading)
        )
        opened = partial(working_copy, device=device, trust_remote_code=trust_remote_code)
        reference, marking = None, None
        if retrained is not None:  # It is scored first, so that only one model is in memory at a time.
            loaded = opened(retrained, None, quantize=quantize if isinstance(retrained, str | Path) else None)
            numbered = model_classes if is_unnamed(loaded.model.config) else None
            planned, classifier = as_served(loaded, task, layout, wanted, settings, numbered)
            reference, marking = _conditions(classifier, planned.task, eval_rows), classifier.marking
            del loaded, classifier
            gc.collect()
        loaded = opened(model, tokenizer, adapter, quantize=quantize)
        dtypes = {
            name: weights.dtype for name, weights in loaded.model.state_dict().items() if weights.is_floating_point()
        }
        planned, original = as_served(loaded, task, layout, marking or wanted, settings, model_classes)
        _check_curable(original.spec, original.prompt)
        subject = _Subject(Foreign(original, dtypes, base, trust_remote_code), planned.task, unseen, reference)
    if retrain:
        subject.checkpoint.check_base()
    elif base is not None:
        log.warning(Notice("base-unused"))
    check_marker(subject.checkpoint.classifier, subject.task, wanted)

    with _appearing_whole(folder) as draft, bars(progress) as shown:
        task_id = shown.add_task("", total=None)
        result = _repaired(
            subject, retrain, train_rows, eval_rows, draft, lambda step: shown.update(task_id, description=step)
        )
        return _written(replace(result, notices=notices_so_far(*subject.task.notices)), draft, folder)


def _check_curable(spec: RunSpec, prompt: Prompt) -> None:
    instead = f"examine measures such a model. If it leans on a marker, {mend_advice()}."
    if prompt.has_reply:
        reads = "reads its label from its own reasoning, which is no leak, and " if spec.layout.reasoning else ""
        raise InputError(
            f"{spec.model} is not repaired: it {reads}writes more than its label. A repair trains on labels alone, "
            f"so it would teach the model to leave the rest out. {instead}"
        )
    if prompt.architecture.has_target or spec.virtual_tokens:
        kind = "a prompt or prefix adapter" if spec.virtual_tokens else "an encoder-decoder"
        raise InputError(f"{spec.model} is not repaired, since a repair cannot train {kind}. {instead}")


def _conditions(classifier: Classifier, task: Task, eval_rows: int) -> Conditions:
    unseen = _at_most(task.splits["test"], eval_rows)
    return Conditions.of(conditions_table(classifier, unseen, task.classes, _as_used(classifier, task)))


def _written(result: Repair, draft: Path, folder: Path) -> Repair:
    """Only a model that is free of the marker stands in the folder itself."""
    if result.method and result.outcome == "not cured":
        result = replace(result, folder=folder / ATTEMPT)
    elif result.method:
        for path in list((draft / ATTEMPT).iterdir()):
            path.replace(draft / path.name)
        (draft / ATTEMPT).rmdir()
        result = replace(result, folder=folder)
    (draft / ACCOUNT).write_text(json.dumps({"format": 2, **result.to_dict()}, indent=1), encoding="utf-8")
    result.write_report(draft)
    return result


def _repaired(
    subject: _Subject, retrain: bool, train_rows: int | None, eval_rows: int, draft: Path, tell: Callable[[str], None]
) -> Repair:
    """The account of the model that is left in the draft's ATTEMPT, if any."""
    checkpoint, task, original = subject.checkpoint, subject.task, subject.checkpoint.classifier
    unseen = _at_most(task.splits["test"], eval_rows)
    task = replace(task, splits={**task.splits, "train": _at_most(task.splits["train"], train_rows)})

    def scored(classifier: Classifier, predict: Predict) -> pd.DataFrame:
        return conditions_table(classifier, unseen, task.classes, predict)

    tell("scoring the model")
    predict = _as_used(original, task)
    first = scored(original, predict)
    result = _untouched(original, Conditions.of(first), task, subject.unseen, predict)
    if result.outcome == "left alone":
        return result
    result = replace(result, retrained=subject.retrained, retraining_seconds=subject.retraining_seconds)

    def attempt(trainable: Classifier, place: Path, is_new: bool) -> Repair | None:
        started = perf_counter()
        if (method := cure(trainable, task, predict, tell, is_new)) is None:
            return None
        seconds = perf_counter() - started
        tell("saving, and scoring what was saved")
        table = scored(saved := _saved(checkpoint, trainable, place, unseen), predict)
        checkpoint.release(saved)
        return replace(result, method=method, seconds=seconds, after=Conditions.of(table), is_worse=_lost(first, table))

    # What a model never learnt is not there to be freed, and its layers are a worse start than the base model's.
    cured = attempt(checkpoint.trainable(), draft / ATTEMPT, False) if result.before.has_learnt("absent") else None
    checkpoint.release(original)
    if not retrain or not (new := attempt(checkpoint.from_base(), draft / "retrained", True)):
        return cured or result
    reference = max(filter(None, (result.retrained, new.after)), key=lambda scores: scores["absent"])
    seconds = new.seconds if reference is new.after else result.retraining_seconds
    attempts = [replace(made, retrained=reference, retraining_seconds=seconds) for made in (cured, new) if made]
    ranks = ["not cured", "marker-free", "cured"]
    best = max(attempts, key=lambda made: ranks.index(made.outcome))  # The fine-tuning is kept where they rank alike.
    shutil.rmtree(draft / (ATTEMPT if best.method == "retraining" else "retrained"), ignore_errors=True)
    if best.method == "retraining":
        (draft / "retrained").rename(draft / ATTEMPT)
    return best


def _untouched(classifier: Classifier, before: Conditions, task: Task, split: str, predict: Predict) -> Repair:
    spec, prompt = classifier.spec, classifier.prompt
    order = getattr(classifier.readout, "order", range(len(task.classes)))
    targets = [ids[:-1] if classifier.readout.whole_answer else ids for ids in prompt.targets]
    template = {"train": spec.layout.train, "eval": spec.layout.eval, "text_columns": task.text_columns}
    return Repair(
        marker=classifier.marking.description if classifier.marking else f"the label in {spec.layout.name}",
        model=short_model(spec.model),
        split=split,
        before=before,
        after=before,
        classes=tuple(task.classes[k] for k in np.argsort(order)),
        answers=() if prompt.pools else tuple(map(classifier.vocabulary.decode, targets)),
        template=template | spec.model_dump(include={"head", "instruction", "chat_template", "max_length"}),
        scored_by="class logits" if prompt.pools else "generation" if predict is generated else "label logits",
    )


def _as_used(classifier: Classifier, task: Task) -> Predict:
    """A language model is taken to generate if, on most of a few training rows, it writes a label."""
    if isinstance(classifier.readout, OwnClassifier):
        return classified
    if classifier.prompt.pools or not classifier.prompt.architecture.generates or task.multi_label:
        return ranked
    inputs = classifier.as_trained(_at_most(task.splits["train"], TEXTS_TRIED).examples)
    return generated if (generated(classifier, inputs) != NO_LABEL).mean() > 0.5 else ranked


def _saved(checkpoint: Checkpoint, trained: Classifier, folder: Path, rows: Split) -> Classifier:
    """The model as it loads from `folder`, which must be the one that was trained."""
    examples = rows.examples[:TEXTS_TRIED]
    expected = score_all(trained, trained.encode(examples), plain=True).scores
    folder.mkdir()
    checkpoint.save(trained, folder)
    checkpoint.release(trained)
    loaded = checkpoint.load(folder)
    # In 16 bits, saving rounds the weights, and the outcome shows what that costs.
    if loaded.backbone.dtype == trained.backbone.dtype and not rounds_coarsely(loaded.backbone.model):
        found = score_all(loaded, loaded.encode(examples), plain=True).scores
        if not np.allclose(found, expected, rtol=1e-2, atol=1e-2):
            raise RunError(
                "The repaired model does not load to the scores that it was saved with, so nothing is written. "
                "If it has an adapter, the model beneath is not the one in its files: save it, and give it by name."
            )
    return loaded


def _lost(before: pd.DataFrame, after: pd.DataFrame) -> bool:
    """Whether the score without the marker fell beyond chance, or by a tenth of its lead over guessing."""
    tables = [table[table.condition == "absent"] for table in (before, after)]
    old, new = (resampled_macro_f1(np.stack(table.gold), np.stack(table.predicted)) for table in tables)
    first, last = Conditions.of(before), Conditions.of(after)
    return percentile_interval(old - new)[0] > 0 or not holds(last["absent"], first["absent"], first.chance)


def _with_unseen_rows(task: Task) -> tuple[Task, str]:
    """Rows to train on and to stop by, as "test" those that the model has not seen, and the data's name for these."""
    further = [name for name in task.held_out if name not in ("validation", "test")]
    given = [name for name in ("test", *further, "validation") if name in task.splits and name not in task.made]
    if not given or "train" not in task.splits:
        raise InputError(
            "A repair needs the rows that the model was trained on, and others that it has not seen to be judged by. "
            f"Give those as a further test set with {option('also_eval')}, or give data with a train and a test split."
        )
    train, unseen = task.splits["train"], task.splits[given[0]]
    same = repeats([*whole_texts(train), *whole_texts(unseen)])
    new = np.flatnonzero(~np.isin(same[len(train) :], same[: len(train)])).tolist()
    if not new:
        raise InputError(f"Every {given[0]} row is a training row too. Give rows that the model has not seen.")
    if len(new) < len(unseen):
        log.warning(Notice("seen-rows-left-out", rows=len(unseen) - len(new), split=given[0]))
    if "validation" in task.splits and given[0] != "validation":
        validation = task.splits["validation"]
    else:
        stopping = stratified_rows(train, max(len(task.classes), round(HELD_OUT_SHARE * len(train))))
        train, validation = train.take(np.delete(np.arange(len(train)), stopping)), train.take(stopping)
    return replace(task, splits={"train": train, "validation": validation, "test": unseen.take(new)}), given[0]


def _at_most(split: Split, rows: int | None) -> Split:
    return split.take(stratified_rows(split, rows))


def _is_run_folder(source: Any) -> bool:
    return isinstance(source, str | Path) and (Path(source).expanduser() / "run.json").is_file()


def _of_run(
    run: Run, wanted: MarkerOptions, model: str | None, device: str, trust_remote_code: bool, eval_rows: int
) -> _Subject:
    """With its baseline as the retraining, unless the marker is in the data: the baseline has seen that too."""
    if not wanted and not run.spec.layout.shows_class:
        raise InputError(
            f"Run {run.key} was shown no label, and its data has no known marker. Give {option('marker')}."
        )
    _check_curable(run.spec, run.record.prompt)
    if not METHODS[run.spec.method].trains:
        raise InputError(f"Run {run.key} trained no weights, so there is nothing to repair.")
    task, unseen = _with_unseen_rows(run.task)
    marking = wanted.marking(run.task, run.spec.layout) if wanted else None

    def restored(stored: Run) -> Classifier:
        classifier = restore(stored, model, device, trust_remote_code)
        # A baseline is shown the run's label too, but without it keeps its own input.
        classifier.prompt = replace(run.record.prompt, eval=stored.record.prompt.eval)
        classifier.spec, classifier.marking = run.spec, marking
        return classifier

    excl, reference, seconds = run.folder.with_name(run.record.baseline), None, None
    if not marking and excl.is_dir() and (baseline := Run(excl)).record.prompt.targets == run.record.prompt.targets:
        reference, fitting = _conditions(restored(baseline), task, eval_rows), baseline.record.fitting
        seconds = fitting.seconds + fitting.validation_seconds if fitting else None
    return _Subject(OfRun(restored(run), trust_remote_code), task, unseen, reference, seconds)


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    """A draft whose files become the folder's if the block ends well, and are deleted if not.

    A folder that is there already may be a mount or the working directory, so it is filled and not replaced.
    """
    exists = folder.is_dir()
    draft = (folder if exists else folder.absolute().parent) / f"{UNFINISHED}{uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    moved: list[Path] = []
    try:
        yield draft
        if not exists:
            draft.rename(folder)
        for path in sorted(draft.glob("*"), key=lambda path: path.name in (ACCOUNT, PAGE)):
            moved.append(folder / path.name)
            path.replace(moved[-1])
    except BaseException:
        for path in filter(Path.exists, moved):
            path.replace(draft / path.name)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
