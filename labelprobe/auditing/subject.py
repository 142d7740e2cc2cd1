"""The set-up under audit: its model, its chat template and its Trainer."""

import random
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from inspect import Parameter, signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from labelprobe.encoding.architectures import architecture_of
from labelprobe.encoding.vocabulary import IGNORED, Ids, Vocabulary
from labelprobe.models.backbone import find_layers
from labelprobe.models.devices import forked_rng
from labelprobe.models.foreign import is_classifier, unwrapped
from labelprobe.models.rounding import rounds_coarsely
from labelprobe.scanning.characters import UNSPACED
from labelprobe.scanning.writing import shared_start

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
Loss = Callable[[Any, dict[str, Any]], Tensor]

TARGET_KEYS = ("labels", "shift_labels")
# In an encoder-decoder's batch as one row: which tokens are the decoder's, and whether the model makes those itself.
IN_DECODER, SHIFTS_LABELS = "in_decoder", "shifts_labels"
ADDED_SPACE = re.compile(f"(?<=[{UNSPACED}]) +| +(?=[{UNSPACED}])")
USUAL_END_OF_THOUGHT = "</think>"
# The words of a trial chat, by which its parts are found again in what a template writes.
RULES, ASKED, REPLY, ASKED_AGAIN, THOUGHT = "Rules0", "Asked1", "Reply1", "Asked2", "Thought1"
TOOL, CALL_ID, RESULT = "Tool1", "CallId001", "Result1"


@dataclass(frozen=True)
class TrainingLoop:
    """By default, a loop of which nothing is known. Without `loss`, the model's own is taken for it."""

    autocast: torch.dtype | None = None
    loss: Loss | None = None
    dropped: int | None = None
    kept: int = 0
    max_length: int | None = None
    checkpoints: bool = False
    keeps_end: bool = False


def loop_of(args: Any, dataset: Any, trainer: Any = None) -> TrainingLoop:
    """A callback gets the arguments and the data set, but not the trainer."""
    # A trainer's loss may wait for the other processes, which need not be auditing.
    loss = _loss_of(trainer) if trainer is not None and args.world_size == 1 else None
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else getattr(args, "mixed_precision", "no")
    dropped, limit = _dropped(args, dataset), getattr(args, "max_length", None)
    kept = len(dataset) if dropped else 0
    keeps_end = getattr(args, "truncation_mode", None) == "keep_end" and not getattr(args, "packing", False)
    return TrainingLoop(AUTOCAST.get(precision), loss, dropped, kept, limit, args.activation_checkpointing, keeps_end)


def _loss_of(trainer: Any) -> Loss:
    def loss(model: Any, inputs: dict[str, Any]) -> Tensor:
        # A copy takes whatever compute_loss counts or logs.
        stand_in = copy(trainer)
        stand_in.state, stand_in._metrics = deepcopy((trainer.state, getattr(trainer, "_metrics", None)))
        stand_in.log, stand_in.current_gradient_accumulation_steps = lambda *_, **__: None, 1
        targets = inputs.get("shift_labels", inputs["labels"])
        return stand_in.compute_loss(model, inputs, num_items_in_batch=(targets != IGNORED).sum())

    return loss


def _dropped(args: Any, dataset: Any) -> int | None:
    """TRL's trainers filter out the rows that max_length leaves of no use. The table beneath still has them."""
    kinds = {kind.__name__ for kind in type(args).__mro__}
    if "SFTConfig" in kinds:
        filters = not (args.dataset_kwargs or {}).get("skip_prepare_dataset") and not args.packing
    elif "DPOConfig" in kinds:
        filters = args.truncation_mode == "keep_start"
    else:
        filters = "RewardConfig" in kinds
    if not filters or getattr(dataset, "_indices", None) is None or args.max_length is None:
        return None
    return dataset.data.num_rows - len(dataset)


@dataclass(frozen=True)
class ChatFrame:
    """The text that opens a user's turn, a reply and a reply with reasoning, and what ends the reasoning.

    `closing` are the tokens after a reply, of which `stop` ends the turn. `starts` open a chat and occur nowhere else.
    `reporting` opens a tool's result, and is empty if the template has no words of its own for that.
    """

    asking: str
    replying: str
    thinking: str
    ends_of_thought: tuple[str, ...]
    closing: Ids
    stop: int | None
    starts: tuple[Ids, ...]
    reporting: str


def chat_frame(tokenizer: Any, template: Any) -> ChatFrame | None:
    """None without a template, or with one that will not write a plain question and its reply."""
    if not template:
        return None

    def encode(text: str) -> Ids:
        return tuple(tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"])

    def write(*turns: dict[str, Any], prompt: bool = False) -> str:
        return _written(tokenizer, template, turns, prompt)

    rules, asked = {"role": "system", "content": RULES}, {"role": "user", "content": ASKED}
    reply, again = {"role": "assistant", "content": REPLY}, {"role": "user", "content": ASKED_AGAIN}
    chat = write(asked, reply)
    if not 0 <= chat.find(ASKED) < chat.find(REPLY):
        return None
    before_reply, closing = _between(chat, ASKED, REPLY), chat.rpartition(REPLY)[2]
    asking_ends, generating = (write(asked, prompt=prompt).rpartition(ASKED)[2] for prompt in (False, True))
    # A template may go on differently in training and at inference, as with an empty block of reasoning.
    thinking = write(asked, reply | {"reasoning_content": THOUGHT, "thinking": THOUGHT})
    shared = _shared_start(tokenizer, before_reply, generating)
    shared = _shared_start(tokenizer, shared, _between(thinking, ASKED, THOUGHT) or shared)
    added = shared[len(_shared_start(tokenizer, shared, asking_ends)) :]
    if generating == asking_ends:  # It has no generation prompt, and opens a reply only where there is one.
        added = before_reply[len(shared) :]
    replying = next((text for text in (added, shared, before_reply) if text.strip()), "")
    if not replying:
        return None

    longer = write(rules, asked, reply, again, reply) or write(asked, reply, again, reply)
    before_question = _between(longer, REPLY, ASKED_AGAIN)
    asking = before_question[len(_shared_start(tokenizer, before_question, closing)) :]
    ends_of_thought = {USUAL_END_OF_THOUGHT, _between(thinking, THOUGHT, REPLY)}
    stop = next((token for token in encode(closing) if _is_control(tokenizer, token)), None)
    openings = [encode(chat.partition(ASKED)[0]), encode(longer.partition(RULES)[0]) if RULES in longer else ()]
    starts = {_unique_start(opening, encode(longer)) for opening in openings}
    call = {"id": CALL_ID, "type": "function", "function": {"name": TOOL, "arguments": {}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "name": TOOL, "tool_call_id": CALL_ID, "content": RESULT}
    reporting = _before_result(tokenizer, write(asked, calling), write(asked, calling, result))
    return ChatFrame(
        asking,
        replying,
        replying + _between(thinking, ASKED, THOUGHT).partition(replying)[2],
        tuple(filter(str.strip, ends_of_thought)),
        encode(closing),
        stop,
        tuple(filter(None, starts)),
        "" if reporting.strip() in asking + replying else reporting,
    )


def places_of(part: Ids, ids: Ids) -> list[int]:
    return [at for at, token in enumerate(ids) if token == part[0] and ids[at : at + len(part)] == part]


def _written(tokenizer: Any, template: Any, turns: Sequence[dict[str, Any]], prompt: bool) -> str:
    """Empty where the template refuses. Some that take pictures want each turn as a list of parts."""
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    template = template.get("default") if isinstance(template, dict) else template
    for chat in (list(turns), in_parts):
        try:
            text = tokenizer.apply_chat_template(
                chat, chat_template=template, tokenize=False, add_generation_prompt=prompt
            )
        except Exception:  # A template is a program, and may raise anything.
            continue
        if ASKED in text:
            return text
    return ""


def _before_result(tokenizer: Any, called: str, answered: str) -> str:
    """What a result adds before its text: the longest stretch that is the same for every tool and call."""
    added, found, _ = answered[len(_shared_start(tokenizer, called, answered)) :].partition(RESULT)
    return max(re.split(f"{TOOL}|{CALL_ID}|{{}}", added.rstrip('"')), key=len) if found else ""


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""


def _shared_start(tokenizer: Any, one: str, other: str) -> str:
    """Never ending inside a tag, as it would between <think> and <|channel|>."""
    shared = one[: shared_start(one, other)]
    unfinished = [
        len(shared) - length
        for text in (one, other)
        for tag in (*tokenizer.get_added_vocab(), "<think>", USUAL_END_OF_THOUGHT)
        if tag in text
        for length in range(1, min(len(tag), len(shared) + 1))
        if text.startswith(tag, len(shared) - length)
    ]
    return shared[: min(unfinished, default=len(shared))]


def _is_control(tokenizer: Any, token: int) -> bool:
    is_added = token in tokenizer.added_tokens_decoder
    return is_added and bool(tokenizer.decode([token], clean_up_tokenization_spaces=False).strip())


def _unique_start(opening: Ids, chat: Ids) -> Ids:
    prefixes = (opening[:length] for length in range(1, len(opening) + 1))
    return next((prefix for prefix in prefixes if not any(places_of(prefix, chat))), ())


def boundary_of(values: Mapping[str, Any]) -> int:
    """The column at which the decoder's inputs begin. It is 0 for a model of one stack."""
    return int((values[IN_DECODER][0] == 0).sum()) if IN_DECODER in values else 0


def _in_two_stacks(values: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder is also fed the line's last token, so that its outputs end where the line does."""
    boundary, ids, mask = boundary_of(values), values["input_ids"], values["attention_mask"]
    stacks = {key: value for key, value in values.items() if key not in (IN_DECODER, SHIFTS_LABELS)}
    stacks |= {"input_ids": ids[:, :boundary], "attention_mask": mask[:, :boundary]}
    if "labels" in values:
        stacks["labels"] = pad(values["labels"][:, boundary + 1 :], (0, 1), value=IGNORED)
        if values[SHIFTS_LABELS]:
            return stacks
    return stacks | {"decoder_input_ids": ids[:, boundary:], "decoder_attention_mask": mask[:, boundary:]}


class Subject:
    """A language model of any architecture, or a sequence classifier, with its tokenizer.

    With `has_stand_in_head`, the classifier's head was made for the audit and says nothing about the classes.
    """

    def __init__(self, model: Any, tokenizer: Any, loop: TrainingLoop, has_stand_in_head: bool = False) -> None:
        self.loop, self.has_stand_in_head = loop, has_stand_in_head
        self._template = getattr(tokenizer, "chat_template", None)
        self.model, self.base = unwrapped(model)
        self.classifies = is_classifier(self.base)
        self.architecture = architecture_of(type(self.base).__name__, self.base.config)
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        self.vocabulary = Vocabulary(self.tokenizer, self.architecture)
        self.special = self.vocabulary.special | {
            index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        self.token = cache(lambda index: self.vocabulary.tokens([index])[0])

    @property
    def shift(self) -> int:
        """How far before its target a language model's output is read."""
        return 0 if self.classifies else self.architecture.shift

    @property
    def has_two_stacks(self) -> bool:
        """Whether a row is a source and a target. A classifier of that build takes one text, as any other does."""
        return self.architecture.has_target and not self.classifies

    @property
    def has_virtual_tokens(self) -> bool:
        return getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)

    @property
    def regresses(self) -> bool:
        return self.base.config.num_labels == 1 or self.base.config.problem_type == "regression"

    @property
    def attention(self) -> str:
        return str(self.base.config.get_text_config()._attn_implementation)

    @cached_property
    def rounds_coarsely(self) -> bool:
        return self.loop.autocast is not None or rounds_coarsely(self.base)

    @cached_property
    def layers(self) -> torch.nn.ModuleList | None:
        """The text model's, also inside a wrapper that has others for pictures."""
        is_wrapper = self.base.config.get_text_config() is not self.base.config and not self.architecture.has_target
        return find_layers(self.base.get_decoder() if is_wrapper else self.base)

    @cached_property
    def chat(self) -> ChatFrame | None:
        if not self.shift or self.has_two_stacks:
            return None
        return chat_frame(self.tokenizer, self._template or self.tokenizer.chat_template)

    @cached_property
    def generation_stops(self) -> set[int]:
        """The tokens at which `generate` ends. A Trainer adds the tokenizer's own to them."""
        listed: Any = getattr(getattr(self.base, "generation_config", None), "eos_token_id", None)
        return {token for token in np.append(listed, self.tokenizer.eos_token_id).tolist() if token is not None}

    @cached_property
    def stops(self) -> set[int]:
        """The tokens that end an answer."""
        return self.generation_stops | ({self.chat.stop} if self.chat and self.chat.stop is not None else set())

    def decoder_inputs(self, lines: int, labels: Tensor | None) -> Tensor:
        """What an encoder-decoder makes of these labels. With none, what it starts to generate from."""
        if labels is not None and hasattr(self.base, "prepare_decoder_input_ids_from_labels"):
            return self.base.prepare_decoder_input_ids_from_labels(labels=labels)
        token = self.base.generation_config.decoder_start_token_id
        start = torch.full((lines, 1), self.tokenizer.bos_token_id if token is None else token)
        if labels is None:
            return start
        return torch.cat([start, labels[:, :-1].masked_fill(labels[:, :-1] == IGNORED, self.tokenizer.pad_token_id)], 1)

    def holds_turns(self, ids: Ids) -> bool:
        return self.chat is not None and any(self.count(ids, turn) for turn in (self.chat.replying, self.chat.asking))

    def count(self, ids: Ids, phrase: str) -> int:
        """The phrase is looked for in the text, since its tokens depend on what is beside it."""
        wanted = "".join(phrase.casefold().split())
        return "".join(self.vocabulary.decode(ids).casefold().split()).count(wanted) if wanted else 0

    def place_after(self, ids: Ids, phrase: str) -> int | None:
        """The place after the last `phrase`. It is near the end as a rule, so ever longer endings are tried."""
        start, length = len(ids), 64
        while start:
            start, length = max(0, len(ids) - length), 4 * length
            ending = ids[start:]
            if total := self.count(ending, phrase):
                return start + bisect_left(range(len(ending)), total, key=lambda end: self.count(ending[:end], phrase))
        return None

    def text(self, ids: Ids) -> str:
        """An unknown token stands for a word of the text, so it is written as one and not as a tag."""
        text = self.vocabulary.decode(ids)
        text = ADDED_SPACE.sub("", text) if self._invents_spaces else text
        return text if self.vocabulary.unknown is None else text.replace(self.tokenizer.unk_token, "unknown")

    @cached_property
    def _invents_spaces(self) -> bool:
        """BERT's tokenizer keeps no spaces, and writes one after every Chinese character."""
        return self.vocabulary.start("a,b") == self.vocabulary.start("a , b")

    def class_name(self, label: float) -> str:
        """A classifier's own name for it, or else the number."""
        name = "" if self.regresses else str((self.base.config.id2label or {}).get(label, ""))
        return name if name and not name.startswith("LABEL_") else f"{label:g}"

    def quote(self, ids: Any) -> str:
        return '"{}"'.format(self.vocabulary.decode(ids).replace("\n", "\\n"))

    @property
    def known_tokens(self) -> int:
        return self.base.get_input_embeddings().weight.shape[0]

    def logits(self, values: Mapping[str, Any]) -> Tensor:
        # With a cache, Transformers no longer finds the borders of packed examples. See `caches`.
        defaults = dict(self.architecture.forward_options)
        arguments = self._arguments({key: value for key, value in values.items() if key not in TARGET_KEYS})
        with self._precision():
            return self.model(**defaults | arguments).logits.float()

    def loss(self, values: Mapping[str, Any]) -> Tensor | None:
        """The trainer's, or else the model's own. None if the model leaves it to the loop."""
        config = self.base.config
        problem = getattr(config, "problem_type", None)  # A classifier guesses it from its first labels, and keeps it.
        try:
            with self._precision():
                arguments = self._arguments(values, every=self.loop.loss is not None)
                if self.loop.loss:
                    return self.loop.loss(self.model, arguments)
                return getattr(self.model(**arguments), "loss", None)
        finally:
            if self.classifies:
                config.problem_type = problem

    def caches(self, values: Mapping[str, Any]) -> bool | None:
        """Whether the model keeps a cache in training. None if that depends on a call that the audit cannot see."""
        checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in self.base.modules())
        if checkpoints or self.loop.checkpoints or not self.architecture.generates:
            return False
        by_default = bool(getattr(self.base.config.get_text_config(), "use_cache", False))
        if not by_default or self.loop.loss is None:
            return None if by_default else False
        given: dict[str, Any] = {}
        with (
            self.model.register_forward_pre_hook(lambda _, __, options: given.update(options), with_kwargs=True),
            torch.no_grad(),
            suppress(Exception),  # The check of the loss reports it.
        ):
            self.loss(values)
        return given.get("use_cache") is not False if given else None

    def _arguments(self, values: Mapping[str, Any], every: bool = False) -> dict[str, Any]:
        values = _in_two_stacks(values) if IN_DECODER in values else values
        parameters = signature(type(self.base).forward).parameters
        every |= any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        return {
            key: value.to(self.device, copy=True) if isinstance(value, Tensor) else value
            for key, value in values.items()
            if every or key in parameters
        }

    @property
    def device(self) -> torch.device:
        device = self.base.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device  # Offloaded, and Accelerate moves the inputs.

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.loop.autocast) if self.loop.autocast else nullcontext()

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        for module in modes:
            # In eval mode, on some CPUs, bitsandbytes repacks a layer's weights for a kernel that cannot train.
            module.training |= hasattr(module, "quant_state")
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with forked_rng(device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
