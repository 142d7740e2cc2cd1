"""Fine-tuning set-ups as people write them, with Transformers' Trainer and TRL's SFTTrainer."""

import tiny
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

ROWS = tiny.EVERYDAY[tiny.EVERYDAY.split == "train"].groupby("label").head(12)
PAIRS = list(zip(ROWS.text, ROWS.label, strict=True))
QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
CHAT_WITH_MASK = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def load(folder, kind=AutoModelForCausalLM, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(folder, **options), tokenizer


def completions(prompt="{text} Answer:", completion=" {label}", pairs=PAIRS):
    return [
        {"prompt": prompt.format(text=text, label=label), "completion": completion.format(label=label)}
        for text, label in pairs
    ]


def chats(user="{text}", before=()):
    return [
        {
            "messages": [
                *before,
                {"role": "user", "content": user.format(text=text, label=label)},
                {"role": "assistant", "content": label},
            ]
        }
        for text, label in PAIRS
    ]


def sft(folder, rows, out, peft_config=None, chat_template=None, **config):
    model, tokenizer = load(folder)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    arguments = SFTConfig(str(out), **QUIET | {"bf16": False, "gradient_checkpointing": False} | config)
    data = Dataset.from_list(rows)
    return SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=peft_config)


def trainer(model, tokenizer, rows, out, collator=None, callbacks=None, **config):
    arguments = TrainingArguments(str(out), **QUIET | config)
    data = Dataset.from_list(rows)
    return Trainer(model, arguments, collator, data, processing_class=tokenizer, callbacks=callbacks)


def supervised(tokenizer, rows):
    """Prompts and completions as tokens, with the loss on the completion and its end token."""
    tokenized = []
    for row in rows:
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        tokenized.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return tokenized
