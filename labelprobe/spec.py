"""RunSpec: the one settings type, for the command line, Python and stored keys."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from perturbations import InputError, Layout
from perturbations.cases import BASELINE_NAME, baseline, case_number, is_from_case
from perturbations.wording import Language, check_wording

DEFAULT_MODEL = "distilbert/distilgpt2"

TUNABLE = ("lr", "batch_size", "epochs", "schedule", "weight_decay", "lora_rank", "lora_alpha", "lora_dropout")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> Self:
        """Build from a user's settings, with errors that name the setting."""
        try:
            return cls(**settings)
        except ValidationError as error:
            faults = [
                f"There is no setting {fault['loc'][0]!r}."
                if fault["type"] == "extra_forbidden"
                else f"{fault['loc'][0]} = {fault['input']!r}: {fault['msg'].removeprefix('Value error, ')}"
                for fault in error.errors()
            ]
            raise InputError("\n".join(faults)) from None


class RunSpec(Settings):
    """Everything that decides one run, apart from its data. docs/reference.md explains each setting.

    None means that the model or the data decides; planning fills it in where it applies.
    """

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    head: str = "voc"
    instruction: Literal["none", "list", "question", "few-shot"] = Field(
        default="none", description="The instruction that goes before the text."
    )
    shots: int = Field(default=0, ge=0, description="Demonstrations before the text, spread over the classes.")
    shot_labels: Literal["true", "random", "flipped"] = Field(
        default="true", description="The labels that the demonstrations show."
    )
    layout: Layout = baseline("voc")
    seed: int = Field(default=42, ge=0, lt=2**32)

    read_at: Literal["last", "label"] | None = Field(
        default=None,
        description="Where a decoder's voc head reads: before the last token (Cases) or before the label (templates).",
    )
    pooling: Literal["first", "last", "mean"] | None = Field(
        default=None,
        description="What the lab head reads: by default an encoder's first token and a decoder's last.",
    )
    label_in: Literal["source", "target"] | None = Field(
        default=None, description="Which stack of an encoder-decoder is shown the label: by default the source."
    )
    language: Language | None = Field(
        default=None, description="The language of the wording; by default that of the texts."
    )
    wording: dict[str, Any] = {}
    chat_template: bool = Field(default=False, description="Wrap each input in the tokenizer's chat template.")
    max_length: int | None = Field(
        default=None,
        gt=0,
        description="Tokens in an input, without a reply; by default 512, or the model's limit if lower.",
    )
    score: Literal["rank", "generate"] = Field(
        default="rank", description="Rank the classes, or read the class from what the model writes, as for a reply."
    )
    max_new_tokens: int | None = Field(
        default=None, gt=0, description="Tokens that the model may write; by default enough for every gold reply."
    )

    train_per_class: int | None = Field(default=None, gt=0, description="Train on this many rows of each class.")
    eval_rows: int | None = Field(default=None, gt=0, description="Score this many rows of each held-out split.")
    probe_rows: int = Field(
        default=64, gt=0, description="Rows of each held-out split for attention, gradient and swap."
    )

    method: str = Field(
        default="lora",
        description="What trains: lora, dora, ia3, prompt, prefix, full (all), head (the last layer) or frozen (none).",
    )
    epochs: int = Field(default=3, gt=0, description="Passes over the training rows.")
    lr: float = Field(default=1e-3, gt=0, description="Learning rate. Unless given, 5e-5 for full and 0.01 for ia3.")
    batch_size: int = Field(default=16, gt=0, description="Examples in a step.")
    schedule: Literal["constant", "linear"] = Field(
        default="constant", description="linear decays the rate to zero and clips gradients at 1."
    )
    loss: Literal["label-tokens", "full-vocab"] = Field(
        default="label-tokens", description="What the voc head's softmax runs over."
    )
    weight_decay: float = Field(default=0.01, ge=0, description="AdamW's weight decay.")
    lora_rank: int = Field(default=8, gt=0, description="LoRA's rank.")
    lora_alpha: int = Field(default=32, gt=0, description="LoRA's alpha.")
    lora_dropout: float = Field(default=0.1, ge=0, lt=1, description="LoRA's dropout.")
    lora_targets: tuple[str, ...] | None = Field(default=None, min_length=1)
    virtual_tokens: int | None = Field(default=16, gt=0, description="Learnt tokens in prompt and prefix tuning.")
    checkpoint: Literal["best", "last"] = Field(
        default="last",
        description="Which weights are scored: by default last for perturb and best for matrix.",
    )
    share: bool = True

    # float16 is for the record of a model that was trained elsewhere. Nothing here trains in it.
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="auto is bfloat16 on a GPU or CPU that is faster in it, if the model suits it."
    )
    quantize: Literal["4bit"] | None = Field(
        default=None, description="Hold the frozen weights in four bits, through bitsandbytes."
    )
    micro_batch_tokens: int = Field(
        default=4096, gt=0, description="Split a batch above this many tokens, and accumulate gradients."
    )
    gradient_checkpointing: bool = Field(default=False, description="Recompute activations to save memory.")
    trust_remote_code: bool = Field(default=False, description="Run code that comes with the model.")

    @field_validator("wording")
    @classmethod
    def _check_wording(cls, wording: dict[str, Any]) -> dict[str, Any]:
        return check_wording(wording)

    @property
    def case(self) -> int | None:
        return case_number(self.layout)

    @property
    def usual_read_at(self) -> Literal["last", "label"]:
        """The paper reads its Cases before the last token. An offset means nothing to a read before the label."""
        return "last" if is_from_case(self.layout) or self.layout.offset is not None else "label"

    @property
    def generates(self) -> bool:
        """Whether the run is scored on what the model writes."""
        return self.score == "generate" or bool(self.layout.reply)

    @property
    def is_baseline(self) -> bool:
        return self.layout.name == BASELINE_NAME

    @property
    def strategy(self) -> str:
        """The paper's name for the three design choices, such as `voc-dir-incl`."""
        paradigm = "dir" if self.instruction == "none" else "inst"
        return f"{self.head}-{paradigm}-{'incl' if self.layout.shows_label else 'excl'}"

    def steps(self, train_rows: int) -> int:
        return 0 if self.method == "frozen" else self.epochs * -(-train_rows // self.batch_size)

    def keyed(self, *without: str) -> dict[str, Any]:
        """The settings that enter a key, in full. The model enters by its revision, since its name may be a path."""
        left_out = {"model", "trust_remote_code", "gradient_checkpointing", *without}
        return self.model_dump(mode="json", exclude=left_out)


class SettingKeywords(TypedDict, total=False):
    """The settings of RunSpec that all the runs of a study share."""

    instruction: Literal["none", "list", "question", "few-shot"]
    shots: int
    shot_labels: Literal["true", "random", "flipped"]
    read_at: Literal["last", "label"] | None
    pooling: Literal["first", "last", "mean"] | None
    label_in: Literal["source", "target"] | None
    language: Language | None
    wording: Mapping[str, Any] | str | Path
    chat_template: bool
    max_length: int | None
    score: Literal["rank", "generate"]
    max_new_tokens: int | None
    train_per_class: int | None
    eval_rows: int | None
    probe_rows: int
    method: str
    epochs: int
    lr: float
    batch_size: int
    schedule: Literal["constant", "linear"]
    loss: Literal["label-tokens", "full-vocab"]
    weight_decay: float
    lora_rank: int
    lora_alpha: int
    lora_dropout: float
    lora_targets: Sequence[str] | None
    virtual_tokens: int
    checkpoint: Literal["best", "last"]
    share: bool
    dtype: Literal["auto", "float32", "bfloat16"]
    quantize: Literal["4bit"] | None
    micro_batch_tokens: int
    gradient_checkpointing: bool
    trust_remote_code: bool


def digest(*values: object) -> str:
    """A short, stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
