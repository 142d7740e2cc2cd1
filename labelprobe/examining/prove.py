"""`prove`: two short runs, on the data as it is and mended, to show what a marker costs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, Unpack

import numpy as np
import torch

from labelprobe.data.loading import TICKETS, DataKeywords, Source, trainable_task
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Example, Task
from labelprobe.encoding.marking import WHOLE, Marking
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.encoding.prompt import Encoded
from labelprobe.examining.readout import can_solve, given_to, lab_layer
from labelprobe.examining.results import Proof
from labelprobe.experiments.executing import bars
from labelprobe.experiments.plan import MarkerOptions, Planner
from labelprobe.judgement import holds
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.heads import HEADS
from labelprobe.models.precision import dtype_of_short_run
from labelprobe.models.training import Fit, Ready
from labelprobe.notices import Notice, keeping_notices, log, notices_so_far
from labelprobe.probing.contrast import conditions_table
from labelprobe.report.panels import short_model
from labelprobe.scanning.result import Scan
from labelprobe.spec import RunSpec
from labelprobe.store.conditions import Conditions
from perturbations import baseline
from perturbations.errors import ON_COMMAND_LINE, InputError, listing, option

PROVING_MODEL = "distilbert/distilbert-base-uncased"
TRAIN_TOKENS, SCORED_TOKENS = 24_000, 10_000  # For each run, and for each condition. More of the first scales both.
BATCH, LEAST_SCORED, MOST_SCORED, MOST_EPOCHS = 8, 60, 400, 5
MOST_SCANNED = 5_000
MARKER_ROOM = 32  # Tokens by which another class's marker may be longer than a row's own.
HARDLY_EVER_WRONG = 0.97  # The share of rows in which a marker is right.
Encoder = Callable[[Classifier, Sequence[Example]], list[Encoded]]


def two_short_runs(
    task: Task,
    marking: Marking,
    spec: RunSpec,
    device: str = "auto",
    tokens: int = TRAIN_TOKENS,
    on_step: Callable[[float], None] = lambda _: None,
    mended: Conditions | None = None,
    head_start: bool = True,
) -> Proof:
    """Both runs take the same rows in the same order. An encoder gets lab's inputs, and a decoder voc's.

    `mended` stands in for the second run, where that is known already. Without `head_start` they are ordinary runs.
    """
    started = perf_counter()
    head = HEADS[open_pretrained(spec.model, spec.trust_remote_code).architecture.usual_head]
    per_class = max(1, MOST_SCANNED // len(task.classes)) if len(task.splits["train"]) > 4 * MOST_SCANNED else None
    settings = {"head": head.name, "layout": head.baseline, "schedule": "linear", "train_per_class": per_class}
    times = max(1, tokens / TRAIN_TOKENS)
    plan, sample, pretrained = Planner(task, marking=marking, scans=False).plan(
        spec.model_copy(update=settings | {"eval_rows": int(times * MOST_SCORED)})
    )
    prompt, backbone = plan.prompt, shared_backbone(pretrained, device, dtype_of_short_run(spec, device))
    train, split = task.keeping(()).splits["train"], "test" if "test" in sample.splits else "validation"
    some = prompt.encode(pretrained.vocabulary, train.take(stratified_rows(train, 200)).examples)
    length = float(np.mean([len(prompt.visible(encoded)) for encoded in some]))

    count = max(BATCH, int(min(tokens / length, MOST_EPOCHS * len(train) * tokens / TRAIN_TOKENS)))
    rows, random = stratified_rows(train, count), np.random.RandomState(spec.seed)
    train = train.take(np.concatenate([random.permutation(rows) for _ in range(-(-count // len(rows)))])[:count])
    scored = sample.splits[split]
    scored = scored.take(stratified_rows(scored, int(times * max(LEAST_SCORED, SCORED_TOKENS / length))))
    longest = min(longest_in(sample, prompt, pretrained) + MARKER_ROOM, plan.spec.max_length or 0)
    # A decoder's own output layer is slow to learn the task, and its short run would blame the marker for that.
    solving = head_start and can_solve(train.targets[: len(rows)], prompt.choices)

    def run(encode: Encoder, start: float, end: float, solve: bool) -> Conditions:
        with Classifier(backbone, plan.spec, prompt, longest, HEADS["lab"] if solve else head) as classifier:
            classifier.marking = marking
            inputs = encode(classifier, train.examples)
            if solve:
                _solve_head(classifier, inputs[: len(rows)], train.targets[: len(rows)])
            batches = Ready(inputs, train.targets, BATCH)
            Fit(classifier, sample, batches=batches).train(lambda share: on_step(start + share * (end - start)))
            return Conditions.of(conditions_table(classifier, scored, task.classes))

    mended = mended or run(Classifier.encode, 0, 0.5, solving)
    # Once a decoder has a marker that is hardly ever wrong, a longer run learns little more of the text.
    # A fitted layer would hand it that for free. The ordinary run is the forecast then, if it did get the marker.
    ordinary = solving and prompt.architecture.generates
    ordinary = ordinary and marking.reliability(train.examples) >= HARDLY_EVER_WRONG
    as_is = run(Classifier.as_trained, 0.5, 0.9 if ordinary else 1, solving and not ordinary)
    repeated = ordinary and not _lives_on_the_marker(as_is, mended)
    if repeated:
        as_is = run(Classifier.as_trained, 0.9, 1, solving)
    on_step(1)
    steps, model = -(-count // BATCH), short_model(spec.model)
    return Proof(marking.description, model, split, as_is, mended, count, steps, perf_counter() - started, repeated)


def _lives_on_the_marker(as_is: Conditions, mended: Conditions) -> bool:
    """Whether it leans on the marker, and with it scores about as well as the text allows, or better."""
    return as_is.leaning == "leans" and holds(as_is["present"], mended["absent"], mended.chance)


@torch.no_grad()
def _solve_head(classifier: Classifier, inputs: Sequence[Encoded], targets: np.ndarray) -> None:
    """From a random layer, a short run is over before it has learnt from the text what a long one does."""
    assert classifier.head is not None
    weight, bias = lab_layer(given_to(classifier, classifier.head, inputs), targets)
    classifier.head.load_state_dict({"weight": weight, "bias": bias})


@keeping_notices()
def prove(
    data: Any = None,
    *,
    model: str = PROVING_MODEL,
    marker: str | Scan | None = None,
    marker_column: str | None = None,
    served_as: str | None = None,
    eval: Any = None,
    tokens: int = TRAIN_TOKENS,
    seed: int | None = None,
    max_length: int | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    out: str | Path | None = None,
    device: str = "auto",
    progress: bool = True,
    **keywords: Unpack[DataKeywords],
) -> Proof:
    """Train a model briefly on the data as it is and mended, and say what the marker costs.

    Args:
        data: anything that `load_task` reads, or a Task. By default it is the built-in support tickets.
        model: a Hub id or a folder.
        marker: a regular expression, or a Scan of this data whose markers are used. By default the data is scanned.
        marker_column: the column that is the marker, or that it is in.
        served_as: what the live system puts in the marker's place.
        eval: prompts as they will be served, from which that is learnt.
        tokens: how many to train on in each run.
        seed: that of both runs.
        max_length: the tokens to which inputs are cut.
        dtype: "float32" or "bfloat16", in place of the machine's choice.
        trust_remote_code: run the code that comes with the model.
        out: a folder for a page.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: show a bar.
        **keywords: those of `load_task`. Texts are raw unless `raw=False`.

    Returns:
        Both runs' scores under each condition, and the outcome.
    """
    if tokens < 1:
        name = "prove_tokens" if ON_COMMAND_LINE.get() else "tokens"
        raise InputError(f"{option(name)} is a number of tokens above 0.")
    scan, pattern = (marker, "auto") if isinstance(marker, Scan) else (None, marker)
    wanted = MarkerOptions(pattern or (None if marker_column else "auto"), marker_column, served_as, eval)
    settings = {"seed": seed, "max_length": max_length, "dtype": dtype, "trust_remote_code": trust_remote_code}
    spec = RunSpec.checked(
        {name: value for name, value in settings.items() if value is not None} | {"model": str(model)}
    )
    task = _task(data, keywords, scan.notices if scan else ())
    marking = wanted.marking(task, baseline("lab"), None if scan is None or marker_column else _of_task(scan, task))
    with bars(progress) as shown:
        bar = shown.add_task("two short runs", total=1)
        proof = two_short_runs(task, marking, spec, device, tokens, lambda share: shown.update(bar, completed=share))
    proof = replace(proof, set_aside=proof.split in task.made, notices=notices_so_far(*task.notices))
    if out is not None:
        log.info(Notice("proof-page-written", path=str(proof.write_report(Path(out).expanduser()))))
    return proof


def _task(data: Any, keywords: DataKeywords, logged: Sequence[str]) -> Task:
    if isinstance(data, Task):
        if keywords:
            raise InputError(f"A Task is already read. For {listing(keywords)}, give prove the data itself.")
        return data
    source = data if isinstance(data, Source) else Source(TICKETS if data is None else data, {"raw": True, **keywords})
    task = trainable_task(source)
    for notice in task.notices:
        if notice not in logged:
            log.warning(notice)
    return task


def _of_task(scan: Scan, task: Task) -> Scan | None:
    """The findings in the inputs, under a run's names for them.

    None where they do not carry over, as those in one turn of a chat, which a run reads whole.
    """
    findings = [found for found in scan.findings if found.is_input and found.level != "note"]
    columns = {found.handle.column for found in findings if found.handle and not found.handle.on_options}
    if scan.classes != task.classes or not columns <= set(task.text_columns):
        return None
    if len(task.text_columns) == 1:
        findings = [replace(found, handle=found.handle and replace(found.handle, column=WHOLE)) for found in findings]
    return replace(scan, findings=tuple(findings))
