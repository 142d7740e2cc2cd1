"""The audit on chats: the template says where the answer is."""

import pytest
import tiny
from setups import CHAT_WITH_MASK, PAIRS, chats, completions, load, sft, supervised
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, LlamaConfig

import labelprobe as lp

# Like SmolLM2's, it ends every turn with the end-of-text token and has a system prompt of its own.
ENDS_TURNS_WITH_EOS = (
    "{% if messages[0].role != 'system' %}<s>system\nBe brief.</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
NO_GENERATION_PROMPT = (
    "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
    "{% else %}[Q] {{ m.content }} [A]{% endif %}{% endfor %}"
)
THINKS = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or '' }}</think>\n{% endif %}{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
THINKS_IN_A_TURN = (
    "{% for m in messages %}{% if m.reasoning_content %}<s>assistant aside:{{ m.reasoning_content }}<end>{% endif %}"
    "<s>{{ m.role }} aloud:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<s>assistant{% endif %}"
)
SHOTS = [
    {"role": "system", "content": "Sort the text."},
    {"role": "user", "content": PAIRS[0][0]},
    {"role": "assistant", "content": PAIRS[0][1]},
]
CLASSES = len({label for _, label in PAIRS})


def tokenized(tokenizer, rows, prompt=False):
    turns = [row["messages"][:-1] if prompt else row["messages"] for row in rows]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=prompt, return_dict=True)["input_ids"]
    return [{"input_ids": row} if prompt else {"input_ids": row, "labels": row} for row in ids]


@pytest.fixture
def audit(model):
    """Of chats with the loss on every token, and with their own prompts or those of other chats."""

    def run(template, rows, asked=None, limit=None):
        llama, tokenizer = load(model("llama"))
        tokenizer.chat_template = template
        llama.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<end>")
        batches = [{key: ids[:limit] for key, ids in row.items()} for row in tokenized(tokenizer, rows)]
        return lp.audit(llama, batches, tokenizer=tokenizer, eval_batches=tokenized(tokenizer, asked or rows, True))

    return run


@pytest.mark.parametrize("config", [{}, {"packing": True, "max_length": 160}], ids=str)
def test_sft_on_messages_needs_no_option(model, tmp_path, config):
    def audited(rows, **options):
        return lp.audit(sft(model("llama"), rows, tmp_path, chat_template=ENDS_TURNS_WITH_EOS, **config), **options)

    found = audited(chats())
    assert (found.verdict, found.classes, found.findings) == ("safe", CLASSES, [])
    assert not any("end token" in note for note in found.notes)
    assert audited(chats(), answer_after="assistant").verdict == "safe"
    assert [finding.kind for finding in audited(chats("{text} ({label})")).findings] == ["leak"]


@pytest.mark.parametrize(
    "template", [ENDS_TURNS_WITH_EOS, NO_GENERATION_PROMPT, THINKS, THINKS_IN_A_TURN], ids=range(4)
)
def test_the_last_reply_is_found_in_every_shape_of_template(audit, template):
    found = audit(template, chats(before=SHOTS))
    assert (found.verdict, found.classes) == ("safe", CLASSES)
    assert any("answers before" in what for what in found.unchecked)
    assert audit(template, chats("{text} ({label})", SHOTS)).verdict == "leak"


@pytest.mark.parametrize("template", [THINKS, THINKS_IN_A_TURN], ids=range(2))
def test_reasoning_that_the_model_writes_itself_is_no_leak(audit, template):
    def thinking(user):
        rows = chats(user)
        for row, (text, label) in zip(rows, PAIRS, strict=True):
            row["messages"][-1]["reasoning_content"] = f"{text} That is {label}."
        return audit(template, rows)

    found = thinking("{text}")
    assert (found.verdict, found.classes) == ("safe", CLASSES)
    assert any("reasoning" in what for what in found.unchecked)
    assert thinking("{text} ({label})").verdict == "leak"


def test_a_demonstration_is_not_taken_for_the_answer_that_was_cut_off(audit, model):
    rows, tokenizer = chats(before=SHOTS), load(model("llama"))[1]
    prompts = [len(row["input_ids"]) for row in tokenized(tokenizer, rows, prompt=True)]
    limit = sorted(prompts)[-10]
    lost = {row for finding in audit(tiny.CHAT, rows, limit=limit).findings for row in finding.rows}
    assert lost == {row for row, length in enumerate(prompts) if length >= limit}


def test_chats_packed_end_to_end_see_each_other(model, tmp_path):
    packing = {"packing": True, "packing_strategy": "wrapped", "max_length": 160}
    found = lp.audit(sft(model("llama"), chats(), tmp_path, chat_template=ENDS_TURNS_WITH_EOS, **packing))
    assert "cross-talk" in [finding.kind for finding in found.findings]


def test_a_system_prompt_on_one_side_only_is_a_mismatch(audit):
    plain, instructed = chats(), chats(before=SHOTS[:1])
    for training, asked in ((plain, instructed), (instructed, plain)):
        (finding,) = audit(tiny.CHAT, training, asked).findings
        assert finding.kind == "mismatch" and "begin differently" in finding.message


def test_a_collator_that_masks_the_end_of_the_turn_as_padding(model):
    llama, tokenizer = load(model("llama"))
    tokenizer.chat_template, tokenizer.padding_side = ENDS_TURNS_WITH_EOS, "right"
    rows = [{"input_ids": row["input_ids"]} for row in tokenized(tokenizer, chats())]
    found = lp.audit(llama, [DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)], tokenizer=tokenizer)
    assert found.verdict == "safe" and any("will not learn to stop" in note for note in found.notes)


def noted(audit, words):
    return [note for note in audit.notes if words in note]


@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_loss_on_a_tools_result_is_noted(model, tmp_path, assistant_only):
    rows = chats()
    for row in rows[10::2]:
        row["messages"][1:1] = [{"role": "assistant", "content": "look up"}, {"role": "tool", "content": "no record"}]
    found = lp.audit(
        sft(model("llama"), rows, tmp_path, chat_template=CHAT_WITH_MASK, assistant_only_loss=assistant_only)
    )
    assert found.verdict == "safe"
    assert len(noted(found, "tool's result in 25 of 60 examples, such as row 10")) == (not assistant_only)


def test_a_tools_result_inside_a_reply_is_noted_and_one_in_the_prompt_is_not(model):
    gpt2, tokenizer = load(model("gpt2"))
    result = "<tool_response>no record</tool_response>"
    for rows, count in ((completions(completion=result + " {label}"), 1), (completions("{text}" + result), 0)):
        assert len(noted(lp.audit(gpt2, supervised(tokenizer, rows), tokenizer=tokenizer), "tool's result")) == count


def test_a_think_block_that_is_closed_twice_is_noted(audit):
    rules = [{"role": "system", "content": "Use <think> and </think>, and answer after </think>."}]
    rows = chats(before=rules)
    assert not noted(audit(THINKS, rows), "closed twice")
    for row in rows[5:]:
        row["messages"][-1]["content"] = "Let me see.</think>" + row["messages"][-1]["content"]
    assert noted(audit(THINKS, rows), "closed twice in 55 of 60 examples, such as row 5")


@pytest.mark.pretrained
def test_smollm2s_own_template(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LlamaConfig(vocab_size=len(tokenizer), **tiny.GROUPED)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for rows, options in ((chats(), {}), (chats(before=SHOTS), {"assistant_only_loss": True})):
        found = lp.audit(sft(tmp_path, rows, tmp_path, **options), eval_batches=tokenized(tokenizer, rows, True))
        assert (found.verdict, found.classes) == ("safe", CLASSES)
