"""What a study will feed its models, shown or written out without loading any weights."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from html import escape
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any

import pandas as pd

from labelprobe.data.task import Task, class_names
from labelprobe.encoding.alignment import choose_specimen
from labelprobe.encoding.prompt import Encoded, Prompt, Shown
from labelprobe.encoding.vocabulary import IGNORED, Vocabulary
from labelprobe.experiments.estimate import TEN_MINUTES, Estimate, estimate
from labelprobe.experiments.plan import Planned
from labelprobe.models.heads import HEADS
from labelprobe.report.narrator import suspicion
from labelprobe.report.panels import counted, describe_inputs
from labelprobe.spec import TUNABLE, RunSpec, digest
from labelprobe.store.folder import write_atomically
from labelprobe.store.record import Plan
from perturbations import Role
from perturbations.errors import ON_COMMAND_LINE, option


class Preview:
    """The result of a dry run: each layout's verdict and tokens, and what the study would cost."""

    def __init__(self, planned: Sequence[Planned], device: str = "auto", may_round: bool = False) -> None:
        self._planned, self._device, self._may_round = planned, device, may_round
        layouts: dict[str, Planned] = {}
        for item in planned:
            inputs = item.plan.condition("seed", "train_per_class", "checkpoint", *TUNABLE)
            layouts.setdefault(inputs + item.plan.spec.model, item)
        self._layouts = list(layouts.values())

    def layouts(self) -> list[dict[str, Any]]:
        """One object for each model, head and layout, as `--dry-run --json` prints them."""
        objects, words = [], dict[str, str]()
        tables = defaultdict[str, list[Plan]](list)
        for plan, *_ in self._layouts:
            tables[plan.condition("layout", "read_at")].append(plan)
        for plans in tables.values():
            words.update(zip((plan.key for plan in plans), describe_inputs(plans), strict=True))
        for plan, task, pretrained in self._layouts:
            table = choose_specimen(plan.prompt, plan.codes, task, pretrained.vocabulary).table
            training, evaluation = table[table.stage == "training"], table[table.stage == "evaluation"]
            objects.append(
                {
                    "data": task.name,
                    "model": plan.spec.model,
                    "head": plan.spec.head,
                    "instruction": plan.spec.instruction,
                    "strategy": plan.spec.strategy,
                    "layout": plan.spec.layout.name,
                    "input": words[plan.key],
                    "settings": {name: getattr(plan.spec, name) for name in self._varied},
                    "verdict": plan.verdict.verdict,
                    "suspect": plan.data_doubt is not None,
                    "leak_bits": plan.verdict.leak_bits,
                    "route": plan.verdict.route,
                    "marker": plan.verdict.marker or plan.verdict.suspect or None,
                    "marker_field": plan.verdict.marker_field or plan.verdict.suspect_field or None,
                    "notices": list(plan.notices),
                    "tokens": training.token.tolist(),
                    "roles": training.role.tolist(),
                    "fields": training.field.tolist(),
                    "reads": training.position[training.read].tolist(),
                    "reply_at": int(training.supervised.argmax()) if plan.prompt.has_reply else None,
                    "target_at": _target_at(training),
                    "eval_target_at": _target_at(evaluation),
                    "eval_tokens": evaluation.token.tolist(),
                    "eval_roles": evaluation.role.tolist(),
                    "eval_fields": evaluation.field.tolist(),
                    "eval_reads": evaluation.position[evaluation.read].tolist(),
                }
            )
        return objects

    @property
    def finding(self) -> str:
        """The verdicts in a sentence or two, the worst first."""
        plans = [item.plan for item in self._layouts]
        verdicts = [plan.verdict for plan in plans]
        names, of = [verdict.verdict for verdict in verdicts], f"of {counted(len(plans), 'training input')}"
        parts = []
        if leaks := names.count("leak"):
            parts.append(f"The label leaks in {leaks} {of}: the model would see the answer that it is asked to give.")
        if marked := next((verdict for verdict in verdicts if verdict.marker), None):
            parts.append(f"The data itself gives it away, by {marked.marker}.")
        if suspects := [verdict for verdict in verdicts if verdict.suspect]:
            parts.append(suspicion(max(suspects, key=lambda verdict: verdict.leak_bits)))
        if not leaks and (odd := names.count("mismatch")):
            start = "In" if parts else "No leak was found, but in"
            parts.append(f"{start} {odd} {of} the model would train on other input than it gets in use.")
        if reasoned := sum(verdict.route == "reply" for verdict in verdicts):
            parts = parts or [f"The label leaks in none {of}."]
            parts.append(
                f"In {reasoned} it is read from the reply's own reasoning, so only generation can score the model."
            )
        if not (marked or suspects) and any(plan.data_doubt for plan in plans):
            return " ".join(parts or ["No layout shows the label."]) + " The data itself may leak it; see the notes."
        return " ".join(parts) or f"The label leaks in none {of}."

    @property
    def verdicts(self) -> pd.DataFrame:
        table = pd.DataFrame(self.layouts())
        varied = [name for name in ("data", "instruction") if table[name].replace("none", None).nunique() > 1]
        table = table.join(pd.DataFrame(table.settings.tolist()))
        return table[[*varied, "model", "head", *self._varied, "strategy", "layout", "verdict", "leak_bits", "route"]]

    @cached_property
    def _varied(self) -> list[str]:
        """The settings, apart from those that have a column in any case, without which two rows would look alike."""
        alike = defaultdict[tuple[str, ...], list[RunSpec]](list)
        for plan, task, _ in self._layouts:
            spec = plan.spec
            alike[task.name, spec.model, spec.strategy, spec.instruction, spec.layout.name].append(spec)
        names = [name for name in RunSpec.model_fields if name not in (*TUNABLE, "virtual_tokens", "lora_targets")]
        return [
            name
            for name in names
            if any(getattr(spec, name) != getattr(specs[0], name) for specs in alike.values() for spec in specs)
        ]

    @property
    def runs(self) -> int:
        return len(self._planned)

    @property
    def fits(self) -> int:
        return len({item.plan.fit for item in self._planned})

    @property
    def train_tokens(self) -> int:
        """The tokens that all fits will train on, counted with the gold label shown."""
        total, epoch = 0, dict[tuple[str, str, Prompt], int]()
        for item in {item.plan.fit: item for item in self._planned}.values():
            alike = item.plan.data.sample, item.plan.model.revision, item.plan.prompt
            if alike not in epoch:
                epoch[alike] = _tokens_in_an_epoch(item)
            total += epoch[alike] * item.plan.spec.epochs if item.plan.spec.steps(1) else 0
        return total

    @cached_property
    def estimate(self) -> Estimate:
        """The `seconds` and `peak_bytes` that the study would take on this machine, to about a factor of two."""
        return estimate(self._planned, self._device, self._may_round)

    @property
    def cost(self) -> str:
        """The size of the study and its estimate in words, with a sample that fits ten minutes if it does not."""
        found = self.estimate
        size = f"{counted(self.runs, 'run')} in {counted(self.fits, 'fit')} would train on {self.train_tokens:,} tokens"
        cost = f"{size}. On this machine ({found.device}) that is roughly {_duration(found.seconds)} and "
        cost += f"{found.peak_bytes / 2**30:.1f} GiB of memory."
        if found.sample and found.sample_seconds:
            flags = (" " if ON_COMMAND_LINE.get() else ", ").join(
                option(name, value) for name, value in found.sample.items()
            )
            return f"{cost} For a first look in about {_duration(found.sample_seconds)}, give {flags}."
        if found.seconds > TEN_MINUTES:
            return f"{cost} No sample fits ten minutes; for a first look, take fewer layouts, seeds or a smaller model."
        return cost

    def export(self, folder: str | Path) -> list[Path]:
        """Write each layout's inputs as `MODEL/STRATEGY/LAYOUT/SPLIT.jsonl`, and return the files."""
        paths = []
        for plan, task, pretrained in self._layouts:
            spec = plan.spec
            place = Path(folder, _file_name(spec.model), spec.strategy, _file_name(spec.layout.name))
            for split in task.splits:
                rows = _exported_rows(plan, task, split, pretrained.vocabulary)
                paths.append(place / f"{split}.jsonl")
                write_atomically(
                    paths[-1], "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
                )
        return paths

    def __repr__(self) -> str:
        return f"{self.finding}\n{self.verdicts.to_string(index=False)}"

    def _repr_html_(self) -> str:
        table = self.verdicts.fillna("").to_html(index=False, float_format="{:.2f}".format)
        return f'<p class="tex2jax_ignore mathjax_ignore">{escape(self.finding)}</p>{table}'


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{round(seconds, -1):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} hours"


def _target_at(tokens: pd.DataFrame) -> int | None:
    return int((tokens["stack"] == "source").sum()) if "stack" in tokens else None


def _tokens_in_an_epoch(item: Planned) -> int:
    plan, task, pretrained = item
    prompt, train = plan.prompt, task.splits["train"]
    contents = prompt.tokenize(pretrained.vocabulary, train.examples, training=True)
    return sum(
        len(prompt.trained(prompt.assemble(content, Shown(gold, gold, drawn=True))))
        + (0 if prompt.has_reply else prompt.forced(gold[0]))
        for content, gold in zip(contents, train.targets.tolist(), strict=True)
    )


def _exported_rows(plan: Plan, task: Task, name: str, vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    split, prompt, random = task.splits[name], plan.prompt, Random(plan.spec.seed)
    shown = [prompt.draw(e.target, random, len(e.choices)) for e in split.examples] if name == "train" else None
    for encoded, gold in zip(prompt.encode(vocabulary, split.examples, shown), split.targets.tolist(), strict=True):
        if shown is None:
            encoded = prompt.question(encoded) if prompt.has_reply else encoded
            arguments: dict[str, Any] = {"input_ids": encoded.ids}
        elif prompt.has_reply:
            arguments = {"input_ids": encoded.ids, "labels": (IGNORED,) * encoded.reply + encoded.ids[encoded.reply :]}
        else:
            arguments = HEADS[plan.spec.head].supervised(prompt, encoded, gold)
        runs = groupby(zip(encoded.parts, encoded.ids, strict=True), key=lambda pair: pair[0])
        segments = [
            {"role": role, "text": vocabulary.decode([i for _, i in run])}
            | ({"field": field} if field not in ("", "text") else {})
            for (role, field), run in runs
        ]
        places = range(len(encoded.ids))
        texts = {"text": places[: encoded.target], "decoder_text": places[encoded.target :]}
        yield {
            **{
                key: _written(plan, encoded, stack, vocabulary)
                for key, stack in (texts if encoded.target else {"text": places}).items()
            },
            "label": class_names(gold, task.classes, task.multi_label),
            "target": [plan.codes[value] for value in gold] if task.multi_label else plan.codes[gold[0]],
            "segments": segments,
            "reads": sorted({position - encoded.target for group in encoded.reads for position in group}),
            **(_by_stack(arguments, encoded.target, prompt.pools) if encoded.target else arguments),
        }


def _written(plan: Plan, encoded: Encoded, places: range, vocabulary: Vocabulary) -> str:
    """Tokenizing the text again adds the tokenizer's special tokens, but not a chat template's."""
    inner = [at for at in places if encoded.roles[at] is not Role.SPECIAL or plan.spec.chat_template]
    return vocabulary.decode(encoded.ids[inner[0] : inner[-1] + 1] if inner else ())


def _by_stack(arguments: dict[str, Any], target: int, pools: bool) -> dict[str, Any]:
    """One row as an encoder-decoder takes it. Its labels stand at the positions that predict them."""
    ids = arguments["input_ids"]
    stacks = arguments | {"input_ids": ids[:target], "decoder_input_ids": ids[target:]}
    if pools or "labels" not in arguments:
        return stacks
    return stacks | {"decoder_input_ids": ids[target:-1], "labels": arguments["labels"][target + 1 :]}


def _file_name(name: str) -> str:
    """A name that stays one file name. A hash keeps apart those that had to change."""
    if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,60}(/[A-Za-z0-9][\w.-]{0,60})?", name, re.ASCII) and "--" not in name:
        return name.replace("/", "--")
    plain = re.sub(r"[^\w-]+", "-", Path(name).name)[-40:].strip("-")
    return f"{plain}-{digest(name)[:6]}".lstrip("-")
