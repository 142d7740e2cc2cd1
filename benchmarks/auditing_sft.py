"""The audit on sound and faulty free-form set-ups of SFTTrainer: python benchmarks/auditing_sft.py ESNLI_TRAIN.csv.

Tokenizers and chat templates are real, and the models tiny and random. The file needs the columns premise, hypothesis,
explanation and label.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from importlib.resources import files
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import pandas as pd
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, LlamaConfig
from trl import SFTConfig, SFTTrainer

import labelprobe as lp

GPT2, PYTHIA, SMOL = "distilbert/distilgpt2", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
# TRL's copies of these chat templates go on SmolLM2's tokenizer, with their control tokens. The first ends a reply.
TEMPLATES = {
    "qwen3": ["<|im_end|>"],
    "qwen2_5": ["<|im_end|>"],
    "llama3": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "\n\n"],
    "gemma": ["<end_of_turn>", "<start_of_turn>"],
    "phi3": ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"],
    "gptoss": ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"],
}
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QUIET = {"use_cpu": True, "bf16": False, "report_to": []}

# Its name, the code of the finding that it must give or None, the tokenizer, the rows and the options.
Setup = tuple[str, str | None, str, list[dict[str, Any]], dict[str, Any]]


@cache
def _tokenizer(name: str) -> Any:
    if name not in TEMPLATES:
        return AutoTokenizer.from_pretrained(name)
    tokenizer = deepcopy(_tokenizer(SMOL))
    tokenizer.add_tokens(TEMPLATES[name], special_tokens=True)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.eos_token, tokenizer.bos_token, tokenizer.pad_token = TEMPLATES[name][0], "<repo_name>", "<|endoftext|>"
    return tokenizer


def _setups(table: pd.DataFrame) -> Iterator[Setup]:
    def turns(question: str, reply: str, **more: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply, **more}]

    def asked(name: str, **options: Any) -> Any:
        return _tokenizer(name).apply_chat_template([chat[:1] for chat in chats], **options)

    def tokenized(late: int = 0, end: bool = True) -> list[dict[str, Any]]:
        encode, rows = _tokenizer(GPT2).encode, []
        for row in pairs:
            ids, start = encode(row["prompt"] + row["completion"] + "<|endoftext|>" * end), len(encode(row["prompt"]))
            rows.append({"input_ids": ids, "labels": [-100] * (start + late) + ids[start + late :]})
        return rows

    questions = [f"{row.premise} Does it follow that {row.hypothesis}" for row in table.itertuples()]
    replies, labels = table.explanation.tolist(), table.label.tolist()
    pairs = [{"prompt": f"{q}\nReply:", "completion": f" {r}"} for q, r in zip(questions, replies, strict=True)]
    texts = [{"text": row["prompt"] + row["completion"]} for row in pairs]
    chats = list(map(turns, questions, replies))
    messages, split = [{"messages": chat} for chat in chats], [{"prompt": c[:1], "completion": c[1:]} for c in chats]
    longer = [{"messages": chats[at - 1] + chat} for at, chat in enumerate(chats)]
    thinking = [
        {"messages": turns(q, r, reasoning_content=replies[at - 1])}
        for at, (q, r) in enumerate(zip(questions, replies, strict=True))
    ]
    reasoned = [
        row | {"completion": f"{row['completion']} Answer: {label}"} for row, label in zip(pairs, labels, strict=True)
    ]
    replies_only, plain = {"assistant_only_loss": True}, [row["prompt"] for row in pairs]

    for name in (GPT2, PYTHIA):
        yield "text", None, name, texts, {}
        yield "prompt and completion", None, name, pairs, {"served": _tokenizer(name)(plain)}
    yield "text, located", None, GPT2, texts, {"answer_after": "Reply:", "served": _tokenizer(GPT2)(plain)}
    yield "text, packed", None, GPT2, texts, {"packing": True}
    yield "completions, packed", None, GPT2, pairs, {"packing": True, "pad_to_multiple_of": 64}
    yield "completions, padding-free", None, GPT2, pairs, {"padding_free": True, "max_length": None}
    yield "tokenized by hand", None, GPT2, tokenized(), {}
    yield "reasoning, then a class", None, GPT2, reasoned, {}
    yield "reasoning, then a class, located", None, GPT2, reasoned, {"answer_after": "Answer:"}
    for name in (SMOL, *TEMPLATES):
        served = {"served": asked(name, add_generation_prompt=True)}
        yield "messages", None, name, messages, served
        yield "assistant only, two turns", None, name, longer, replies_only
    yield "chat prompt and completion", None, SMOL, split, {"served": asked(SMOL, add_generation_prompt=True)}
    yield "a base model's end token, which TRL mends", None, SMOL, messages, {"eos": "<|endoftext|>"}
    yield "two turns", None, SMOL, longer, {}
    yield "assistant only, packed", None, SMOL, longer, replies_only | {"packing": True}
    yield "think blocks", None, "qwen3", thinking, {"served": asked("qwen3", add_generation_prompt=True)}
    yield "think blocks, assistant only", None, "qwen3", thinking, replies_only

    cut = "answer-loses-its-end"
    yield "text, cut", cut, GPT2, texts, {"max_length": 48}
    yield "completions, cut", cut, GPT2, pairs, {"max_length": 48}
    yield "messages, cut", cut, SMOL, messages, {"max_length": 90}
    yield "two turns, cut", cut, "llama3", longer, replies_only | {"max_length": 110}
    yield "think blocks, cut", cut, "qwen3", thinking, {"max_length": 72}
    yield "cut by packing", cut, GPT2, pairs, {"packing": True, "max_length": 48}
    yield "cut before the reply", "nothing-supervised", SMOL, messages, {"max_length": 56}
    yield "cut at the start", "prompt-loses-its-start", SMOL, split, {"max_length": 90, "truncation_mode": "keep_end"}
    yield "wrapped packing", "cross-talk", GPT2, pairs, {"packing": True, "packing_strategy": "wrapped"}
    yield "text, end token as padding", "end-token-masked", GPT2, texts, {"masks_by_id": True}
    yield "messages, end token as padding", "end-token-masked", SMOL, messages, {"masks_by_id": True}
    yield "no end token", "end-token-missing", GPT2, tokenized(end=False), {}
    yield "mask one token late", "answer-starts-unsupervised", GPT2, tokenized(late=1), {}
    shifted = [row | {"labels": [*row["labels"][1:], -100]} for row in tokenized()]
    yield "labels shifted by hand", "labels-shifted-already", GPT2, shifted, {}
    padded = [{"input_ids": [*row["input_ids"], *[_tokenizer(GPT2).eos_token_id] * 128][:128]} for row in tokenized()]
    yield "padded by hand", "loss-on-padding", GPT2, padded, {}
    by_hand = [{"input_ids": ids} for ids in _tokenizer(SMOL).apply_chat_template(chats)["input_ids"]]
    yield "a base model's end token, by hand", "generation-does-not-stop", SMOL, by_hand, {"eos": "<|endoftext|>"}
    unmarked = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    )
    unmarked += "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    yield "end of turn outside the mask", "end-token-masked", SMOL, messages, replies_only | {"template": unmarked}
    ends = "prompts-end-differently"
    yield "no generation prompt", ends, SMOL, messages, {"served": asked(SMOL)}
    spaced = [{"prompt": row["prompt"] + " ", "completion": row["completion"][1:]} for row in pairs]
    yield "trailing space", ends, GPT2, spaced, {"served": _tokenizer(GPT2)([row["prompt"] for row in spaced])}
    unthinking = asked("qwen3", add_generation_prompt=True, enable_thinking=False)
    yield "thinking off in use", ends, "qwen3", thinking, {"served": unthinking}
    instructed = [{"messages": [{"role": "system", "content": "Explain."}, *chat]} for chat in chats]
    yield (
        "another system prompt",
        "prompts-begin-differently",
        SMOL,
        instructed,
        {"served": asked(SMOL, add_generation_prompt=True)},
    )
    leaking = [row | {"prompt": f"[{label}] {row['prompt']}"} for row, label in zip(reasoned, labels, strict=True)]
    yield "class in the prompt, reasoning", "marker-in-sight", GPT2, leaking, {}


def _audit(name: str, rows: list[dict[str, Any]], options: dict[str, Any], folder: str) -> lp.Audit:
    options, tokenizer = dict(options), _tokenizer(name)
    if options.keys() & {"eos", "template"}:
        tokenizer = deepcopy(tokenizer)
        tokenizer.eos_token = options.pop("eos", tokenizer.eos_token)
        tokenizer.chat_template = options.pop("template", tokenizer.chat_template)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False) if options.pop("masks_by_id", False) else None
    given = {"eval_batches": options.pop("served", None), "answer_after": options.pop("answer_after", None)}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, initializer_range=0.2, **TINY)
    model, data = AutoModelForCausalLM.from_config(config), datasets.Dataset.from_list(rows)
    trainer = SFTTrainer(model, SFTConfig(folder, **QUIET | options), collator, data, processing_class=tokenizer)
    if collator:  # It cannot pad the labels that the trainer made.
        trainer.train_dataset = trainer.train_dataset.remove_columns("labels")
    return lp.audit(trainer, **given)


def main(file: str, rows: int = 100, only: str = "") -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    tally = Counter[tuple[bool, bool]]()
    print("| set-up | tokenizer | verdict | findings | notes | right |\n|---|---|---|---|---|---|")
    for title, fault, name, data, options in _setups(pd.read_csv(file, nrows=rows)):
        if only in title:
            with TemporaryDirectory() as folder:
                audit = _audit(name, data, options, folder)
            found = [finding.message.code for finding in audit.findings]
            is_right = fault in found if fault else audit.verdict == "safe"
            tally[bool(fault), is_right] += 1
            cells = title, name, audit.verdict, " ".join(found), " ".join(note.code for note in audit.notes), is_right
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\nSound and passed: {tally[False, True]} of {tally[False, True] + tally[False, False]}.")
    print(f"Faulty and named: {tally[True, True]} of {tally[True, True] + tally[True, False]}.")


if __name__ == "__main__":
    typer.run(main)
