"""Architecture: how a kind of model takes its input, what a position sees, where it is read, and what loads it.

A new one is a class here, and its place in ARCHITECTURES. Other code asks for these facts, and never for the kind.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic_core import core_schema

from perturbations.errors import InputError, Named

if TYPE_CHECKING:
    from torch import Tensor

ReadRule = Literal["first", "last", "mean", "at-answer", "before-answer", "before-last"]


class Architecture(ABC):
    """It has no state, and is stored as its `name`."""

    name: str
    slot_token: str
    """The tokenizer's special token that stands in a `{slot}`."""
    closes_texts: bool
    """Whether the tokenizer's special tokens follow each text. If not, an empty text needs a token to be read at."""
    generates: bool
    """Whether it writes a reply token by token, as a chat template and a whole answer call for."""
    has_target = False
    """Whether an input is a source for an encoder and then a target for a decoder. Every read is in the target."""
    shift: int
    """How many positions before a token the logits that score it are."""
    pooling: Literal["first", "last"]
    """The token at which Transformers' sequence classifier reads. It finds the last one by the padding."""
    usual_head: str
    """The head that such a model is most often fine-tuned with."""
    peft_task: str | None
    """PEFT's name for the task of its language model."""
    forward_options: ClassVar[Mapping[str, Any]]
    """What a forward pass is given besides its inputs."""

    @abstractmethod
    def describes(self, config: Any) -> bool:
        """Whether a model with this Transformers config is of this kind."""

    @abstractmethod
    def language_model_class(self, config: Any) -> Any:
        """The Auto class that loads the model with its language-model head."""

    @abstractmethod
    def horizon(self, position: int, length: int, target: int = 0) -> int:
        """How many tokens from the start a position can see, in an input whose target, if any, begins at `target`."""

    @abstractmethod
    def attention_mask(self, together: "Tensor") -> "Tensor":
        """Of the pairs `[..., query, key]` that are in one input, those in which the query can see the key."""

    @abstractmethod
    def read_rule(self, read_at: str | None) -> ReadRule:
        """Where a label token's logits are read."""

    @abstractmethod
    def last_token(self, ids: Sequence[int], padding: int | None) -> int:
        """The position that the model's own classifier takes for an input's last."""

    @property
    def looks_ahead(self) -> bool:
        """Whether a position can see a later one."""
        return self.horizon(0, 2, target=2) == 2

    def shareable(self, prefix: int) -> int:
        """How many tokens of a prefix have the same states whatever follows, so that inputs can share them."""
        return 0 if self.looks_ahead else prefix

    def pooled_position(self, length: int) -> int:
        """Where a sequence classifier reads an input that has no padding."""
        return 0 if self.pooling == "first" else length - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        stored = core_schema.plain_serializer_function_ser_schema(lambda architecture: architecture.name)
        return core_schema.no_info_plain_validator_function(lambda name: _named(str(name)), serialization=stored)


class Encoder(Architecture):
    """A masked language model, such as BERT. Every position sees the whole input, and scores its own token."""

    name = "encoder"
    slot_token = "mask_token"
    closes_texts = True
    generates = False
    shift = 0
    pooling = "first"
    usual_head = "lab"
    peft_task = None
    forward_options: ClassVar = {}

    def describes(self, config: Any) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        return _loads_as(config, "AutoModelForMaskedLM", MODEL_FOR_MASKED_LM_MAPPING_NAMES)

    def language_model_class(self, config: Any) -> Any:
        from transformers import AutoModelForMaskedLM

        return AutoModelForMaskedLM

    def horizon(self, position: int, length: int, target: int = 0) -> int:
        return length

    def attention_mask(self, together: "Tensor") -> "Tensor":
        return together

    def read_rule(self, read_at: str | None) -> ReadRule:
        return "at-answer"

    def last_token(self, ids: Sequence[int], padding: int | None) -> int:
        return len(ids) - 1


class Decoder(Architecture):
    """A causal language model, such as GPT-2. A position sees no later one, and scores the next token."""

    name = "decoder"
    slot_token = "eos_token"
    closes_texts = False  # A closing token would move the last one.
    generates = True
    shift = 1
    pooling = "last"
    usual_head = "voc"
    peft_task = "CAUSAL_LM"
    forward_options: ClassVar = {"use_cache": False}

    def describes(self, config: Any) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        # BERT and its kin have a causal class too, which is for those that are configured as decoders.
        if Encoder().describes(config) and not getattr(config, "is_decoder", False):
            return False
        return _loads_as(config, "AutoModelForCausalLM", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or _is_wrapper(config)

    def language_model_class(self, config: Any) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        return AutoModelForImageTextToText if _is_wrapper(config) else AutoModelForCausalLM

    def horizon(self, position: int, length: int, target: int = 0) -> int:
        return position + 1

    def attention_mask(self, together: "Tensor") -> "Tensor":
        return together.tril()

    def read_rule(self, read_at: str | None) -> ReadRule:
        return "before-last" if read_at == "last" else "before-answer"

    def last_token(self, ids: Sequence[int], padding: int | None) -> int:
        return max((at for at, token in enumerate(ids) if token != padding), default=0)


class EncoderDecoder(Decoder):
    """Such as T5 or BART. All of the source is seen from everywhere, and the target is read as a decoder's input is."""

    name = "encoder-decoder"
    closes_texts = True
    has_target = True
    peft_task = "SEQ_2_SEQ_LM"

    def describes(self, config: Any) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as families

        is_known = config.model_type in families or "AutoModelForSeq2SeqLM" in getattr(config, "auto_map", {})
        return is_known and _has_two_stacks(config)

    def language_model_class(self, config: Any) -> Any:
        from transformers import AutoModelForSeq2SeqLM

        return AutoModelForSeq2SeqLM

    def horizon(self, position: int, length: int, target: int = 0) -> int:
        return max(position + 1, target)


ARCHITECTURES = Named[Architecture]("architecture", [Decoder(), Encoder(), EncoderDecoder()])


def architecture_of(name: str, config: Any) -> Architecture:
    """The first of ARCHITECTURES that describes the model. `name` is for the error if none does."""
    for architecture in ARCHITECTURES.values():
        if architecture.describes(config):
            return architecture
    raise InputError(
        f"{name} is a {config.model_type} model, which has no language-model head. labelprobe needs a masked "
        "language model, such as BERT, a causal one, such as GPT-2, or one from text to text, such as T5."
    )


def _named(name: str) -> Architecture:
    return ARCHITECTURES[name]


def _has_two_stacks(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def _loads_as(config: Any, auto_class: str, families: Mapping[str, str]) -> bool:
    """Whether this Auto class, or the model's own code for it, loads the whole model. BART's would load a half."""
    is_known = config.model_type in families or auto_class in getattr(config, "auto_map", {})
    return is_known and not _has_two_stacks(config)


def _is_wrapper(config: Any) -> bool:
    """A decoder inside a model that also takes images, such as Mistral 3 or Qwen-VL."""
    from transformers.models.auto import modeling_auto as auto

    kind = config.model_type
    takes_images = kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not _has_two_stacks(config)
    return takes_images and kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
