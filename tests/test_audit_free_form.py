"""The audit where every answer differs, and where a reply reasons before its class."""

import pytest
from setups import CHAT_WITH_MASK, PAIRS, load, sft, supervised
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

import labelprobe as lp

TEXTS = [text for text, _ in PAIRS]
FREE = [{"prompt": f"{text} Reply:", "completion": f" {TEXTS[at - 7]}"} for at, text in enumerate(TEXTS)]
CHAT = CHAT_WITH_MASK.replace("<end>", "</s>")


def turns(at):
    return [{"role": "user", "content": TEXTS[at]}, {"role": "assistant", "content": TEXTS[at - 7]}]


def codes(audit):
    return [finding.message.code for finding in audit.findings]


def notes(audit):
    return [note.code for note in audit.notes]


@pytest.fixture
def gpt2(model):
    return load(model("gpt2"))


@pytest.fixture
def audit(gpt2):
    def run(rows=FREE, change=dict, **options):
        return lp.audit(gpt2[0], [change(row) for row in supervised(gpt2[1], rows)], tokenizer=gpt2[1], **options)

    return run


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (FREE, {}),
        (FREE, {"packing": True, "max_length": 128, "pad_to_multiple_of": 32}),
        ([{"text": row["prompt"] + row["completion"]} for row in FREE], {}),
        ([{"messages": turns(at - 1) + turns(at)} for at in range(len(TEXTS))], {"assistant_only_loss": True}),
    ],
    ids=["completions", "packed", "text", "two turns"],
)
def test_sound_sft_passes_and_says_that_no_marker_was_sought(model, tmp_path, rows, config):
    found = lp.audit(sft(model("llama"), rows, tmp_path, chat_template=CHAT, **config))
    assert (found.verdict, found.free_form, found.classes, found.notes) == ("safe", True, 0, [])
    assert "search for a marker was not made" in str(found) and "No marker" not in str(found)


def late(row):
    start = row["labels"].count(-100) + 1
    return row | {"labels": [-100] * start + row["labels"][start:]}


@pytest.mark.parametrize(
    ("change", "verdict", "code"),
    [
        (lambda row: row | {"labels": [*row["labels"][:-1], -100]}, "no-target", "end-token-masked"),
        (lambda row: {key: ids[:-1] for key, ids in row.items()}, "no-target", "end-token-missing"),
        (lambda row: row | {"labels": [*row["labels"][1:], -100]}, "misaligned", "labels-shifted-already"),
        (lambda row: row | {"labels": [-100, *row["labels"][:-1]]}, "leak", "labels-lag-behind"),
        (lambda row: row | {"input_ids": row["input_ids"][::-1]}, "misaligned", "labels-are-not-the-inputs"),
        (lambda row: {key: ids + [2] * 5 for key, ids in row.items()}, "misaligned", "loss-on-padding"),
        (late, "misaligned", "answer-starts-unsupervised"),
    ],
)
def test_each_fault_of_the_labels_is_named(audit, change, verdict, code):
    found = audit(change=change)
    assert (found.verdict, codes(found)[0]) == (verdict, code)


@pytest.mark.parametrize("over", [3, 20])
def test_cut_answers_are_a_note_when_few_and_a_fault_when_many(audit, gpt2, over):
    rows = supervised(gpt2[1], FREE)
    limit = sorted(len(row["input_ids"]) for row in rows)[-over - 1]
    cut = tuple(at for at, row in enumerate(rows) if len(row["input_ids"]) > limit)
    found = audit(change=lambda row: {key: ids[:limit] for key, ids in row.items()})
    if over == 3:
        assert found.verdict == "safe" and f"In {len(cut)} of 60 examples the answer is cut off" in found.notes[0]
    else:
        assert [(f.message.code, f.rows) for f in found.findings] == [("answer-loses-its-end", cut)]


def test_faults_of_chats(model, tmp_path):
    def audited(template, **config):
        rows = [{"messages": turns(at)} for at in range(len(TEXTS))]
        return lp.audit(sft(model("llama"), rows, tmp_path, chat_template=template, **config))

    assert (codes(found := audited(CHAT)), notes(found)) == ([], ["loss-on-prompts"])
    unmarked = CHAT.replace("</s>{% endgeneration %}", "{% endgeneration %}</s>").partition("{% if add_gen")[0]
    assert codes(audited(unmarked, assistant_only_loss=True)) == ["end-token-masked"]
    for some_or_all in (42, 28):
        assert "prompt-loses-its-start" in codes(audited(CHAT, max_length=some_or_all, truncation_mode="keep_end"))
    skips = CHAT.replace("{% generation %}{{ m.content }}", "{{ m.content[:9] }}{% generation %}{{ m.content[9:] }}")
    assert codes(audited(skips, assistant_only_loss=True)) == ["answer-starts-unsupervised"]


def test_a_turn_that_ends_with_a_token_at_which_generate_goes_on(model):
    llama, tokenizer = load(model("llama"))
    chats = tokenizer.apply_chat_template(list(map(turns, range(len(TEXTS)))))["input_ids"]
    rows = [{"input_ids": ids, "labels": ids} for ids in chats]
    assert codes(lp.audit(llama, rows, tokenizer=tokenizer)) == ["generation-does-not-stop"]
    llama.generation_config.eos_token_id = [2, tokenizer.convert_tokens_to_ids("<end>")]
    assert lp.audit(llama, rows, tokenizer=tokenizer).verdict == "safe"


def test_one_ending_in_other_tokens_is_shown_token_by_token(audit, gpt2):
    spelled = [token for letter in " Reply:" for token in gpt2[1].encode(letter)]
    prompts = [{"input_ids": gpt2[1].encode(text) + spelled} for text in TEXTS]
    assert '"p" "l" "y" ":" against' in audit(eval_batches=prompts).findings[0].message


def test_a_chat_that_is_cut_in_its_second_question_still_teaches_its_first_reply(model):
    llama, tokenizer = load(model("llama"))
    tokenizer.chat_template = CHAT
    chats = [turns(at) + turns(at - 1)[: 2 - (at == 5)] for at in range(len(TEXTS))]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer.apply_chat_template(chats)["input_ids"]]
    assert lp.audit(llama, rows, tokenizer=tokenizer).verdict == "safe"


def test_a_collator_that_masks_the_end_token_as_padding(gpt2):
    rows = [{"input_ids": row["input_ids"]} for row in supervised(gpt2[1], FREE)]
    batch = DataCollatorForLanguageModeling(gpt2[1], mlm=False)(rows)
    assert codes(lp.audit(gpt2[0], batch, tokenizer=gpt2[1])) == ["end-token-masked"]


def test_a_loss_on_padding_is_a_note_where_there_are_classes(gpt2):
    rows = supervised(gpt2[1], [{"prompt": f"{text} So:", "completion": f" {label}"} for text, label in PAIRS])
    batch = DataCollatorForSeq2Seq(gpt2[1], label_pad_token_id=gpt2[1].pad_token_id)(rows)
    found = lp.audit(gpt2[0], batch, tokenizer=gpt2[1])
    assert found.verdict == "safe" and "loss-on-padding-of-classes" in notes(found)


@pytest.mark.parametrize(("ending", "expected"), [("", []), (" ", ["prompts-end-differently"])])
def test_prompts_are_held_against_training(audit, gpt2, ending, expected):
    assert codes(audit(eval_batches=gpt2[1]([row["prompt"] + ending for row in FREE]))) == expected


def test_an_answer_that_stands_in_its_prompt_is_noted(audit):
    found = audit([row | {"prompt": row["prompt"] + row["completion"] + " Reply:"} for row in FREE])
    assert notes(found) == ["answer-in-prompt"]


def test_a_few_rows_of_many_classes_are_not_taken_for_free_form(audit):
    rows = [{"prompt": f"[{at % 40}] {text} So:", "completion": f" kind {at % 40}"} for at, text in enumerate(TEXTS)]
    assert codes(audit(rows)) == ["open-answers"]


@pytest.mark.parametrize("answer_after", [None, "Answer:"])
def test_a_reply_that_reasons_first_has_one_verdict(audit, gpt2, answer_after):
    def audited(prompt, change=dict, **options):
        rows = [
            {"prompt": prompt.format(text=text, label=label), "completion": f" It is {label}: {text} Answer: {label}"}
            for text, label in PAIRS
        ]
        return audit(rows, change, answer_after=answer_after, **options)

    found = audited("{text} Reply:", eval_batches=gpt2[1]([f"{text} Reply:" for text in TEXTS]))
    assert (found.verdict, found.classes, notes(found)) == ("safe", 5, ["class-read-from-reply"])
    assert codes(audited("({label}) {text} Reply:")) == ["marker-in-sight"]
    unended = audited("{text} Reply:", lambda row: row | {"labels": [*row["labels"][:-1], -100]})
    assert codes(unended) == ["end-token-masked"]
    with_gold = gpt2[1]([f"{text} Reply: Answer:" for text in TEXTS])
    assert audited("{text} Reply:", eval_batches=with_gold).verdict == "mismatch"
    cut = audited("{text} Reply:", lambda row: {key: ids[:56] for key, ids in row.items()})
    assert (cut.verdict, cut.classes) == ("no-target", 5)


def filled(prompt, reply):
    values = [
        {"text": text, "label": label, "why": TEXTS[at * 7 % len(TEXTS)]} for at, (text, label) in enumerate(PAIRS)
    ]
    return [{"prompt": prompt.format(**row), "completion": reply.format(**row)} for row in values]


def on_every_token(row):
    return row | {"labels": row["input_ids"]}


@pytest.mark.parametrize("answer_after", [None, "Answer:"])
def test_plain_text_that_reasons_has_one_verdict(audit, gpt2, answer_after):
    def audited(prompt, reply=" {why} It is {label}. Answer: {label}", **options):
        return audit(filled(prompt, reply), on_every_token, answer_after=answer_after, **options)

    found = audited("{text}\n>")
    assert (found.verdict, codes(found)) == ("inconclusive", ["marker-or-reasoning"])
    assert audited("{text}\n>", " {why} Answer: {label}").verdict == "safe"
    assert audited("({label}) {text}\n>").verdict == "leak"
    assert audited("{text}\n>", " It is {label}. Answer: {label}").verdict == "leak"
    assert audited("{text} <think>").verdict == "safe"
    found = audited("{text}\n>", eval_batches=gpt2[1]([f"{text}\n>" for text in TEXTS]))
    assert found.verdict == "safe" and "class-read-from-reply" in notes(found)
    two_fields = gpt2[1]([f"{text}\n> {TEXTS[at - 1]}. Answer:" for at, text in enumerate(TEXTS)])
    assert audited("{text}\n>", eval_batches=two_fields).verdict == "leak"


@pytest.mark.parametrize(("prompt", "verdict"), [("{text} Reply:", "safe"), ("{text} ({label}) Reply:", "leak")])
def test_the_words_that_open_the_reasoning_settle_plain_text(audit, prompt, verdict):
    found = audit(filled(prompt, " {why} It is {label}. Answer: {label}"), on_every_token, answer_after="Reply:")
    assert (found.verdict, found.classes) == (verdict, 5)


@pytest.mark.parametrize("answer_after", [None, "Answer:"])
def test_a_class_that_is_explained_afterwards_is_a_class(audit, answer_after):
    def audited(prompt, change=dict):
        return audit(filled(prompt, " Answer: {label}, because {why}"), change, answer_after=answer_after)

    found = audited("{text} Reply:")
    assert (found.verdict, found.classes, found.free_form) == ("safe", 5, False)
    assert "class-read-from-reply" not in notes(found)
    assert codes(audited("{text} ({label}) Reply:")) == ["marker-in-sight"]
    assert codes(audited("{text} Reply:", lambda row: row | {"labels": [*row["labels"][:-1], -100]})) == [
        "end-token-masked"
    ]


def masked(row):
    return row | {"labels": [*row["labels"][:-1], -100]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([masked] * 5, []),
        (
            [masked] * 4 + [lambda row: {key: ids[:-1] for key, ids in row.items()}] * 4,
            ["end-token-masked", "end-token-missing"],
        ),
        ([lambda row: row | {"input_ids": [40] * len(row["labels"])}], ["labels-are-not-the-inputs"]),
        ([lambda row: row | {"labels": [*row["labels"][1:], -100]}], ["labels-shifted-already"]),
        ([lambda row: row | {"labels": [-100, *row["labels"][:-1]]}], ["labels-lag-behind"]),
        ([late] * 20, ["answer-starts-unsupervised"]),
    ],
)
def test_flaws_of_some_rows_add_up_and_wrong_labels_always_count(audit, changes, expected):
    each = iter(changes)
    assert codes(audit(change=lambda row: next(each, dict)(row))) == expected
