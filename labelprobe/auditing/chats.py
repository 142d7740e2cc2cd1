"""Where the turns of a chat begin and end, learnt by putting a few made-up chats through the template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from labelprobe.encoding.vocabulary import Ids

RULES, ASKED, REPLY, ASKED_AGAIN, THOUGHT = "Rules0", "Asked1", "Reply1", "Asked2", "Thought1"
USUAL_END_OF_THOUGHT = "</think>"
TOOL, CALL_ID, RESULT = "Tool1", "CallId001", "Result1"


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


def chat_form(tokenizer: Any, template: Any) -> ChatFrame | None:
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
    shared = "".join(own for own, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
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
