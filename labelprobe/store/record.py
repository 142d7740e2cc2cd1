"""The schemas of `run.json` and `about.json`, and stored tables. docs/reference.md describes them."""

import json
from dataclasses import asdict, replace
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field

from labelprobe.data.task import SPLITS, Reading, Split, Task
from labelprobe.encoding.prompt import Prompt
from labelprobe.encoding.verdict import Verdict, visible_signature
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.notices import Notice
from labelprobe.spec import RunSpec, digest
from labelprobe.store.migrate import upgraded_record
from perturbations import InputError

FORMAT = 3

Schema = TypeVar("Schema", bound=BaseModel)
FIELD = "field:"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class DataRecord(_Record):
    """`fingerprint` is the whole task's, and `sample` that of the rows used, which the folder keeps.

    `reading` says how the rows were read from their source, if they had one.
    `arguments` are that source and the options given for it, as on a command line.
    """

    name: str
    fingerprint: str
    sample: str
    classes: tuple[str, ...]
    multi_label: bool
    rows: dict[str, int]
    text_columns: tuple[str, ...] = ()
    reading: Reading | None = None
    arguments: tuple[str, ...] = ()


class ModelRecord(_Record):
    location: str
    revision: str


class TextTokens(_Record):
    """A hash of the tokens that the rows' own fields get before any is cut, and the most that one row has."""

    fingerprint: str
    longest: int

    @classmethod
    def of(cls, prompt: Prompt, vocabulary: Vocabulary, task: Task) -> Self:
        """Further test sets are left out, since adding one makes no other run."""
        examples = [example for name in SPLITS if name in task.splits for example in task.splits[name].examples]
        stages = [True] if prompt.filled(True) == prompt.filled(False) else [True, False]
        contents = [content for training in stages for content in prompt.tokenize(vocabulary, examples, training)]
        ids = [[stretch.ids for part in (*c.parts, *c.reply) for stretch in part] for c in contents]
        return cls(fingerprint=digest(ids), longest=max(map(len, contents)))


class Tuning(_Record):
    """The grid that a run's settings come from, and the seeds that chose among them.

    A trial is one point of the grid. It is scored on validation alone, and is no result.
    """

    grid: dict[str, tuple[int | float | str, ...]]
    seeds: tuple[int, ...]
    trial: bool


class Plan(_Record):
    """What is known of a run before it trains. `baseline` is the key of the `excl` run with its settings.

    Formats 1 and 2 have no `text_tokens`.
    """

    format: int = FORMAT
    key: str
    fit: str
    baseline: str
    spec: RunSpec
    data: DataRecord
    model: ModelRecord
    prompt: Prompt
    text_tokens: TextTokens | None = None
    codes: tuple[str, ...]
    verdict: Verdict
    notices: tuple[Notice, ...]
    tuning: Tuning | None = None
    marking: dict[str, Any] | None = None

    @property
    def is_trial(self) -> bool:
        return self.tuning is not None and self.tuning.trial

    @property
    def data_doubt(self) -> Notice | None:
        """The first notice that the data leaks, or may, in what the model sees."""
        return next((notice for notice in self.notices if notice.code in ("data-leaks", "data-may-leak")), None)

    def condition(self, *without: str) -> str:
        """A hash of the data, the model and the settings that were not tuned. Runs that agree on it compare."""
        grid = self.tuning and (self.tuning.grid, self.tuning.seeds)
        settings = self.spec.keyed(*without, *(self.tuning.grid if self.tuning else ()))
        return digest(self.data.fingerprint, self.model.revision, settings, grid)

    def run_key(self, *also: object) -> str:
        """A hash of all that makes this run: its data, its model, its settings and the tokens that its rows get."""
        tuning = self.tuning and self.tuning.model_dump(mode="json")
        return digest(self._rows(), self.spec.keyed(), frame_signature(self.prompt), tuning, *also)

    def fit_key(self, *also: object) -> str:
        """The same, without what training cannot see. Runs that agree on it have the same weights."""
        unseen = ["checkpoint", "probe_rows", "score", *(["layout", "read_at"] if self.spec.share else [])]
        unseen += [] if self.prompt.has_reply else ["max_new_tokens"]  # Only a reply is validated by generation.
        visible = _visible_signature(replace(self.prompt, room=self._room_used()))
        return digest(self._rows(), self.spec.keyed(*unseen), visible, *also)

    def _rows(self) -> tuple[object, ...]:
        tokens = self.text_tokens and self.text_tokens.fingerprint
        return self.data.fingerprint, self.data.sample, self.model.revision, tokens, self._room_used()

    def _room_used(self) -> int:
        """Room that no row fills changes no token."""
        return min(self.prompt.room, self.text_tokens.longest) if self.text_tokens else self.prompt.room


_visible_signature = lru_cache(maxsize=256)(visible_signature)


@lru_cache(maxsize=256)
def frame_signature(prompt: Prompt) -> str:
    """A hash of the tokens round a row's own, with each class shown and with none, and of where they are read."""
    inputs = [(encoded.ids, encoded.reads) for encoded in prompt.every_form((-1,))]
    return digest(inputs, prompt.targets, prompt.serving and asdict(prompt.serving))


class Fitting(_Record):
    """How the weights came about. `micro_batch_tokens` is below the setting if memory ran out."""

    steps: int
    best_step: int
    seconds: float
    tokens: int
    validation_seconds: float
    validation_tokens: int
    peak_bytes: int
    path: str
    plain_reason: str
    device: str
    dtype: str
    threads: int
    micro_batch_tokens: int
    versions: dict[str, str]


class Measures(_Record):
    """One held-out split. The measures of a label are None where the layout shows none.

    `macro_f1_without_marker` is for a run whose inputs hold a marker of the data in use too. A run that is scored
    by generation has `unparsed_share`, and one with a reply the label's share of that reply's loss and tokens.
    A split whose rows lack their gold replies has nothing that is teacher-forced, such as `training_layout_f1`.
    """

    rows: int
    probed_rows: int
    macro_f1: float
    micro_f1: float
    accuracy: float
    training_layout_f1: float | None
    chance: float
    chance_sd: float
    top_class_share: float
    effective_classes: float
    truncated_share: float
    outside_share: float | None = None
    label_attention: float | None = None
    label_attention_pretrained: float | None = None
    label_attention_uniform: float | None = None
    top_layer: int | None = None
    top_head: int | None = None
    top_head_attention: float | None = None
    label_gradient_share: float | None = None
    swap_follow: float | None = None
    macro_f1_without_marker: float | None = None
    unparsed_share: float | None = None
    label_loss_share: float | None = None
    label_token_share: float | None = None


class Record(Plan):
    """A finished run. A model that was trained elsewhere has no `fitting`."""

    fitting: Fitting | None
    measures: dict[str, Measures]


class Further(_Record):
    """A run's measures on a further test set. `fingerprint` is that of the rows."""

    format: int = FORMAT
    fingerprint: str
    measures: Measures


class Published(_Record):
    """One figure from a paper. Scores are percentages, as papers print them."""

    data: str
    model: str
    strategy: str
    layout: str
    instruction: str
    split: str
    metric: str
    value: float
    sd: float | None = None


class About(_Record):
    """What the report says of a folder beyond its runs. `margin` is in macro-F1, as a fraction.

    `dtypes` has what `auto` was settled as, by the model's revision. `notices` has what each of the `commands`
    printed when it last ran.
    """

    format: int = FORMAT
    title: str = ""
    commands: tuple[str, ...] = ()
    alpha: float = Field(default=0.005, gt=0, lt=1)
    margin: float = Field(default=0.02, gt=0, lt=1)
    published: tuple[Published, ...] = ()
    dtypes: dict[str, str] = {}
    notices: dict[str, tuple[Notice, ...]] = {}


def split_table(split: Split) -> pd.DataFrame:
    fields = {FIELD + name: list(cells) for name, cells in split.fields.items()}
    choices = {"choices": list(map(list, split.choices))} if split.choices else {}
    return pd.DataFrame({"text": split.texts, "target": list(split.targets), **fields, **choices})


def table_split(table: pd.DataFrame) -> Split:
    fields = {name.removeprefix(FIELD): table[name].tolist() for name in table if name.startswith(FIELD)}
    choices = list(map(tuple, table.choices)) if "choices" in table else ()
    return Split(table.text.tolist(), np.stack(table.target.tolist()), fields, choices)


def table_bytes(table: pd.DataFrame) -> bytes:
    buffer = BytesIO()
    table.to_parquet(buffer, index=False)
    return buffer.getvalue()


def read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path, columns=columns)
    except (OSError, ValueError) as error:
        raise _damaged(path) from error
    _check_format(path, table.attrs.get("format", 1))
    return table


def read_record(path: Path, schema: type[Schema]) -> Schema:
    stored = read_versioned(path)
    try:
        return schema.model_validate(upgraded_record(stored))
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        found = stored["format"] + 0
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error
    _check_format(path, found)
    return stored


def _check_format(path: Path, found: int) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has format {found}, and this labelprobe reads up to {FORMAT}. Upgrade labelprobe.")


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged. Restore it from a copy, or delete it (for a run, its whole folder) "
        "and repeat the command that made it."
    )
