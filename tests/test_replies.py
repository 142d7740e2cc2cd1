"""Replies that the model writes: their tokens, their verdict, how a class is read from them, and whole runs."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
from transformers import AutoTokenizer

import labelprobe as lp
from labelprobe.data.metrics import NO_LABEL
from labelprobe.encoding.generation import Generation
from labelprobe.encoding.prompt import Shown
from labelprobe.encoding.replies import cut_reasoning, equally_long, with_own_replies, with_reply_of
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.probing.gauge import Gauge
from labelprobe.store.run import confusion_table
from perturbations import Layout, Role, Wording, choose_forms

REASONS = Layout("reasons", reply="Because {why} Answer: {label}")
EXPLAINS = Layout("explains", reply="{label}, because {why}")
THINKS = "<think>{why}</think>{label}"


def reasoned():
    rows = tiny.frame().reset_index(drop=True)
    return rows.assign(why=[f"it is about {name}{' too' * (at % 3)}" for at, name in enumerate(rows.label)])


@pytest.fixture(scope="module")
def data():
    return lp.load_task(reasoned())


@pytest.fixture
def encoded(planned, data):
    """A plan, its vocabulary, and each training row in its training input."""

    def encode(family="gpt2", layout=REASONS, rows=None, **settings):
        plan, sample, pretrained = planned(family, data=rows or data, layout=layout, **{"head": "answer"} | settings)
        examples = sample.splits["train"].examples
        inputs = plan.prompt.encode(pretrained.vocabulary, examples, [Shown.everywhere(e.target) for e in examples])
        return plan, pretrained.vocabulary, list(zip(examples, inputs, strict=True))

    return encode


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("layout", [REASONS, EXPLAINS, Layout("cued", "{text} Answer:", reply="{label}")])
def test_a_training_input_is_what_the_tokenizer_makes_of_the_text_and_its_reply(encoded, data, family, layout):
    plan, vocabulary, rows = encoded(family, layout)
    for example, row in rows:
        reply = layout.reply.format(label=data.classes[example.target[0]], **example.fields)
        whole = f"{example.text} Answer: {reply}" if layout.name == "cued" else f"{example.text}\n{reply}"
        assert list(row.ids) == [*vocabulary.tokenizer(whole)["input_ids"], vocabulary.tokenizer.eos_token_id]
        assert plan.prompt.reply_text(vocabulary, row.ids[row.reply :]) == reply
        assert plan.prompt.parse(vocabulary, row.ids[row.reply :]) == example.target[0]
        assert row.ids[row.last_read + 1] == plan.prompt.targets[example.target[0]][len(plan.prompt.stem)]


def test_the_model_is_asked_what_it_was_trained_on_and_needs_no_field_of_the_reply(encoded):
    plan, vocabulary, rows = encoded()
    for example, row in rows:
        (asked,) = map(plan.prompt.question, plan.prompt.encode(vocabulary, [example.text]))
        assert asked.ids == row.ids[: row.reply]


def test_a_reply_fills_the_assistants_turn(encoded, data):
    _, vocabulary, [(example, row), *_] = encoded("llama", chat_template=True)
    turns = [{"role": "user", "content": example.text}]
    reply = {
        "role": "assistant",
        "content": f"Because {example.fields['why']} Answer: {data.classes[example.target[0]]}",
    }
    render = vocabulary.tokenizer.apply_chat_template
    assert vocabulary.decode(row.ids[: row.reply]) == render(turns, tokenize=False, add_generation_prompt=True)
    assert vocabulary.decode(row.ids) + "\n" == render([*turns, reply], tokenize=False)


@pytest.mark.parametrize(
    ("finished", "opening", "written"),
    [
        ("{{ m.content }}", "", THINKS),
        ("{{ m.content.replace('</think>', '\n</think>\n\n') }}", "", "<think>{why}\n</think>\n\n{label}"),
        ("{{ m.content.split('</think>')[-1] }}", "<think>\n", "{why}</think>{label}"),
        ("<think></think>{{ m.content }}", "<think>", "{why}</think>{label}"),
    ],
    ids=["as given", "laid out", "dropped", "one more"],
)
def test_a_think_block_is_opened_once_and_keeps_its_reasoning(planned, model, finished, opening, written):
    tokenizer = AutoTokenizer.from_pretrained(model("llama"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    turn = "{% if m.role == 'assistant' %}" + finished + "{% else %}{{ m.content }}{% endif %}"
    template = tiny.CHAT.replace("{{ m.content }}", turn)
    tokenizer.chat_template = template.replace("<s>assistant\n{% endif", "<s>assistant\n" + opening + "{% endif")
    vocabulary = Vocabulary(tokenizer, planned("llama").pretrained.architecture)
    assert vocabulary.wrapping(True, reply=THINKS).reply == written
    assert vocabulary.markup("</think>") == (tokenizer.convert_tokens_to_ids("</think>"),)


def test_reasoning_that_names_the_class_is_no_leak_but_needs_generation(encoded):
    first, last = (encoded(layout=layout)[0] for layout in (REASONS, EXPLAINS))
    assert (first.verdict.verdict, first.verdict.route, first.marking) == ("safe", "reply", None)
    assert (last.verdict.verdict, last.verdict.route) == ("safe", None)
    assert "label-read-from-reply" in [notice.code for notice in first.notices]


def test_replies_share_a_fit_only_if_all_their_tokens_agree(encoded):
    renamed = Layout("renamed", reply=EXPLAINS.reply)
    other_ending = Layout("other", reply="{label}, since {why}")
    one, same, other = (encoded(layout=layout)[0].fit for layout in (EXPLAINS, renamed, other_ending))
    assert one == same != other


def test_scoring_by_generation_trains_nothing_new(planned):
    ranked, generated = (planned("gpt2", head="answer", score=score).plan for score in ("rank", "generate"))
    assert ranked.fit == generated.fit
    assert ranked.key != generated.key


def test_texts_give_way_alike_and_a_reply_is_never_cut(encoded):
    rows = reasoned().assign(text=lambda table: table.text + " and so on" * 40)
    rows.loc[0, "why"] += " really" * 20
    plan, vocabulary, inputs = encoded(rows=lp.load_task(rows))
    assert len({row.reply for _, row in inputs}) == 1
    assert max(len(row.ids) for _, row in inputs) <= vocabulary.positions
    assert inputs[0][1].reply + plan.prompt.max_new_tokens <= vocabulary.positions
    for example, row in inputs:
        assert f"Because {example.fields['why']} Answer:" in vocabulary.decode(row.ids[row.reply :])


def test_a_reply_that_cannot_fit_is_refused_by_its_row(encoded):
    rows = reasoned()
    rows.loc[2, "why"] += " really" * 200
    with pytest.raises(lp.InputError, match=r"row 3: its reply takes .* never cut"):
        encoded(rows=lp.load_task(rows))


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("gpt2", ["--reply", "Because {why}"], "must hold {label} exactly once"),
        ("gpt2", ["--reply", "{reason} {label}"], 'no column "reason"'),
        ("gpt2", ["--reply", "{rare} {label}"], '"rare" is empty or missing'),
        ("bert", ["--reply", "{why} {label}"], "is an encoder"),
        ("bert", ["--reply", "{why} {label}", "--head", "voc"], "needs a model that writes"),
        ("bert", ["--score", "generate"], "needs a model that writes"),
        ("gpt2", ["--reply", "{why} {label}", "--head", "lab"], "needs a head that writes"),
        ("gpt2", ["--reply", "{label}", "--template", "{text} {label}"], "Take its label or slot out"),
        ("gpt2", ["--max-new-tokens", "5"], "is for a reply"),
    ],
)
def test_what_cannot_be_a_reply_gets_a_message(cli, model, tmp_path, family, arguments, message):
    reasoned().assign(rare=lambda rows: rows.why.where(rows.index > 0)).to_csv(tmp_path / "d.csv", index=False)
    result = cli("perturb", tmp_path / "d.csv", "--model", model(family), "--dry-run", *arguments, status=2)
    assert message in result.output


def test_a_column_that_a_reply_names_is_not_called_unused(model):
    (_, layout) = lp.perturb(
        reasoned().assign(spare="x"), model=model("gpt2"), layouts=[REASONS], dry_run=True
    ).layouts()
    assert [notice.values for notice in layout["notices"] if notice.code == "columns-unused"] == [
        {"columns": ["spare"]}
    ]


CLASSES = ("yes", "no", "no idea")
AFTER_CUE = Generation(CLASSES, (), 9, reasons=True, cue="Answer:", closing="")
AT_THE_END = Generation(CLASSES, (), 9, reasons=True, closing=".")
FIRST = Generation(CLASSES, (), 9)


@pytest.mark.parametrize(
    ("generation", "text", "ended", "expected"),
    [
        (AFTER_CUE, "It is not yes. Answer: no", True, 1),
        (AFTER_CUE, "Answer: yes, I thought. Answer:No idea", True, 2),
        (AFTER_CUE, "So. Answer: yes\nAnother text\nSo. Answer: no", False, 0),
        (AFTER_CUE, "I would say yes", True, NO_LABEL),
        (AFTER_CUE, "Answer: nothing", True, NO_LABEL),
        (AT_THE_END, "Not yes, so no.", True, 1),
        (AT_THE_END, "It may be yes or no.", False, NO_LABEL),
        (AT_THE_END, "Play the piano.", True, NO_LABEL),
        (FIRST, "no idea, because yes", False, 2),
        (FIRST, "Perhaps yes", True, NO_LABEL),
        (FIRST, "", True, NO_LABEL),
        (AFTER_CUE, "Answer: yes, I thought. Answer: no, surely", True, 1),
        (AFTER_CUE, "So. Answer: no id", False, NO_LABEL),
        (AFTER_CUE, "So. Answer: no", False, NO_LABEL),
        (AFTER_CUE, "So. Answer: yes", False, 0),
        (replace(AFTER_CUE, end_of_thought="</think>"), "<think>Answer: yes? But", False, NO_LABEL),
        (replace(AFTER_CUE, end_of_thought="</think>"), "Answer: yes?</think>Answer: no. And", False, 1),
        (replace(AFTER_CUE, pattern=r"Answer: (\w+)"), "Answer: yes? Answer: maybe", True, NO_LABEL),
        (Generation(CLASSES, (), 9, reasons=True), "It might be yes, but", False, NO_LABEL),
        (Generation(CLASSES, (), 9, reasons=True, pattern=r"(?:So|Thus) (\w+)"), "Is it yes? Hm.", True, NO_LABEL),
        (Generation(("toxic", "kind"), (), 9, reasons=True, closing=""), "It is non-toxic", True, NO_LABEL),
        (Generation(("3", "5"), (), 9, reasons=True, cue="Stars:", closing=""), "Stars: 3.5", True, NO_LABEL),
        (Generation(("A", "a"), (), 1), "a", False, 1),
        (Generation(("正面", "负面"), (), 9, reasons=True, closing=""), "所以是负面", True, 1),
    ],
)
def test_only_a_label_in_the_labels_place_counts(generation, text, ended, expected):
    assert generation.parse(text, ended) == expected


def test_reasoning_is_cut_and_swapped_with_the_label_left_in_its_place(encoded):
    plan, vocabulary, rows = encoded()
    (example, one), (lender, other) = rows[0], rows[-1]
    (unreasoned,) = plan.prompt.encode(vocabulary, [example])
    assert cut_reasoning(one, 1) == one
    assert plan.prompt.visible(cut_reasoning(one, 0)) == plan.prompt.visible(unreasoned)
    swapped = with_reply_of(one, other)
    assert vocabulary.decode(plan.prompt.visible(swapped)) == f"{example.text}\nBecause {lender.fields['why']} Answer:"
    short, long = (plan.prompt.visible(row) for row in (one, swapped))
    matched = equally_long(one, swapped)
    assert len(short) != len(long)
    assert matched[0].reads == matched[1].reads == ((min(len(short), len(long)) - 1,),)


def test_a_layout_renders_its_reply_without_a_tokenizer():
    forms = choose_forms(["bad", "good"], Wording.builtin("en"))
    segments = REASONS.render({"text": "Fine.", "why": "I smiled."}, forms, shown=1)
    assert "".join(segment.text for segment in segments) == "Fine.\nBecause I smiled. Answer: 1"
    assert [segment.text for segment in segments if segment.role is Role.REPLY] == [" I smiled."]


def chats():
    rows = reasoned()
    endings = [" Thanks." if at % 2 else "" for at in rows.index]
    replies = "So {x} " + rows.why + ". Answer: " + rows.label + endings
    return pd.DataFrame({"prompt": rows.text, "completion": replies, "split": rows.split})


def test_a_file_of_completions_trains_on_its_own_replies_word_for_word(encoded):
    task, layout = with_own_replies(lp.load_task(chats(), answer_pattern=r"Answer: (\w+)"))
    assert layout.reply.endswith("{reply.before}. Answer: {label}{reply.after}")
    plan, vocabulary, rows = encoded(layout=layout, rows=task)
    completions = chats().set_index("prompt").completion
    for example, row in rows:
        assert plan.prompt.reply_text(vocabulary, row.ids[row.reply :]) == completions[example.text]
        assert plan.prompt.parse(vocabulary, row.ids[row.reply :]) == example.target[0]


def test_a_chats_own_reply_is_exported_as_its_template_writes_the_whole_chat(model, tmp_path):
    system, rows = {"role": "system", "content": "Sort it."}, chats()
    turns = [
        [system, {"role": "user", "content": row.prompt}, {"role": "assistant", "content": row.completion}]
        for row in rows.itertuples()
    ]
    table = pd.DataFrame({"messages": turns, "split": rows.split})
    lp.perturb(table, answer_pattern=r"Answer: (\w+)", model=model("llama"), chat_template=True, export=tmp_path)
    exported = pd.read_json(next(tmp_path.glob("*/*/own-reply/train.jsonl")), lines=True).text
    render = AutoTokenizer.from_pretrained(model("llama")).apply_chat_template
    assert list(exported + "\n") == [render(chat, tokenize=False) for chat in table.messages[table.split == "train"]]


def test_own_replies_are_the_default_where_the_model_can_write(model):
    def layouts(family, **design):
        preview = lp.perturb(chats(), answer_pattern=r"Answer: (\w+)", model=model(family), dry_run=True, **design)
        return preview.verdicts.layout.tolist()

    assert layouts("gpt2") == ["excl", "own-reply"]
    assert layouts("gpt2", cases=[8]) == ["excl", "case-8"]
    assert len(layouts("bert")) == 10


def test_an_export_supervises_the_reply_and_holds_it_back_from_the_test_rows(model, data, tmp_path):
    lp.perturb(data, model=model("gpt2"), layouts=[REASONS], export=tmp_path)
    train, test = (
        json.loads(next(tmp_path.glob(f"*/*/reasons/{split}.jsonl")).read_text().splitlines()[0])
        for split in ("train", "test")
    )
    decode = AutoTokenizer.from_pretrained(model("gpt2")).decode
    supervised = decode([label for label in train["labels"] if label != -100])
    assert supervised == f"Because it is about {train['label']} Answer: {train['label']}</s>"
    assert decode(test["input_ids"]) == data.splits["test"].texts[0] + "\n"


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("llama", {"chat_template": True}), ("t5", {})])
def test_a_run_is_scored_on_the_replies_that_it_stores_and_that_predict_writes(
    model, data, tmp_path, no_report, family, settings
):
    training = {"method": "full", "lr": 5e-3, "epochs": 30, "batch_size": 18, "probe_rows": 3}
    study = lp.perturb(data, model=model(family), layouts=[REASONS], out=tmp_path, **training, **settings)
    assert not study.failures
    run = study.get(layout="reasons")
    replies, (row,) = run.replies(), study.results.query("layout == 'reasons' and split == 'test'").itertuples()
    answers = replies.generated.str.extract(r"Answer:\s*(cooking|health|money)\b")[0]
    assert answers.notna().any()
    assert replies.prediction.fillna("").tolist() == answers.fillna("").tolist()
    assert (row.score, row.unparsed_share) == ("generate", answers.isna().mean())
    assert row.accuracy == (answers == replies.label).mean()
    predicted = lp.predict(run, data.splits["test"].texts)
    assert predicted.reply.tolist() == replies.generated.tolist()
    assert predicted.prediction.fillna("").tolist() == answers.fillna("").tolist()


def test_a_reply_without_a_label_is_wrong_and_is_counted(model, data, tmp_path, no_report):
    study = lp.perturb(data, model=model("gpt2"), layouts=[REASONS], max_new_tokens=2, epochs=1, out=tmp_path)
    run = study.get(layout="reasons")
    assert (run.record.measures["test"].unparsed_share, run.record.measures["test"].macro_f1) == (1, 0)
    assert run.predictions().prediction.isna().all()
    assert confusion_table(run).predicted.tolist() == ["(no label)"] * 3
    assert "replies-stopped-early" in [notice.code for notice in run.record.notices]


def codes(plan):
    return [notice.code for notice in plan.notices]


def test_an_answer_inside_a_thought_is_not_the_models_answer(encoded):
    plan, vocabulary, _ = encoded(layout=Layout("thinks", reply="<think>{why}</think>{why} Answer: {label}"))
    assert plan.prompt.parse(vocabulary, vocabulary.phrase("<think>Answer: money, or")) == NO_LABEL
    assert "gold-replies-misread" not in codes(plan)


def test_a_letter_beyond_a_rows_options_is_no_label(encoded):
    plan, vocabulary, rows = encoded()
    reply = next(row.ids[row.reply :] for example, row in rows if example.target == (2,))
    assert [plan.prompt.parse(vocabulary, reply, offered) for offered in (0, 3, 2)] == [2, 2, NO_LABEL]


def test_gold_replies_that_would_count_as_wrong_are_told_of(encoded):
    rows = lp.load_task(reasoned().assign(why="not money or health"))
    assert "gold-replies-misread" in codes(encoded(layout=Layout("bare", reply="{why} {label} {why}"), rows=rows)[0])
    assert "gold-replies-misread" not in codes(encoded(rows=rows)[0])


def test_a_low_limit_is_told_of_once_and_only_if_it_comes_before_a_label(encoded):
    first, _, rows = encoded(layout=EXPLAINS)
    most = max(map(len, first.prompt.targets))
    assert most < min(len(row.ids) - row.reply for _, row in rows)
    layouts = EXPLAINS, REASONS, Layout("longer", reply="I think that {why} Answer: {label}")
    plans = [encoded(layout=layout, max_new_tokens=most)[0] for layout in layouts]
    none, one, same = ([n for n in plan.notices if n.code == "replies-stopped-early"] for plan in plans)
    assert none == [] != one == same


def test_after_demonstrations_a_reply_ends_with_its_line(encoded):
    plan, vocabulary, [(example, row), *_] = encoded(layout=Layout("bare", reply="{why} {label}"), shots=1)
    running_on = row.ids[row.reply : -1] + vocabulary.phrase("\n") + vocabulary.phrase("Another text")
    assert plan.prompt.parse(vocabulary, running_on) == example.target[0]


def test_a_task_that_is_read_already_has_no_reply_column_called_unused(model, data):
    assert "columns-unused" in codes(data)
    for layout in lp.perturb(data, model=model("gpt2"), layouts=[REASONS], dry_run=True).layouts():
        assert "columns-unused" not in [notice.code for notice in layout["notices"]]


def test_own_replies_take_a_limit_on_what_is_written(model):
    options = {"answer_pattern": r"Answer: (\w+)", "max_new_tokens": 40, "dry_run": True}
    assert lp.perturb(chats(), model=model("gpt2"), **options).verdicts.layout.tolist() == ["excl", "own-reply"]


def test_a_study_file_asks_for_the_datas_own_replies(model):
    study = {
        "models": [model("gpt2")],
        "own_replies": True,
        "data": [{"name": "d", "answer_pattern": r"Answer: (\w+)"}],
    }
    verdicts = lp.run(study, data={"d": chats()}, dry_run=True).verdicts
    assert verdicts[["head", "layout"]].to_numpy().tolist() == [["answer", "excl"], ["answer", "own-reply"]]
    with pytest.raises(lp.InputError, match="own_replies needs chats"):
        lp.run(study | {"data": [{"name": "d"}]}, data={"d": reasoned()}, dry_run=True)


def unexplained(*splits):
    rows = reasoned()
    return lp.load_task(rows.assign(why=rows.why.mask(rows.split.isin(splits))))


def test_a_gauge_forces_the_gold_and_the_swapped_reply_and_generates_the_other(classifier, data, monkeypatch):
    built, split = classifier("gpt2", data=data, layout=REASONS, head="answer", max_new_tokens=2), data.splits["test"]

    def copying(_, inputs):
        texts = [built.vocabulary.decode(encoded.ids[encoded.reply : encoded.last_read]) for encoded in inputs]
        return np.array([[next(at for at, name in enumerate(data.classes) if name in text)] for text in texts])

    monkeypatch.setattr("labelprobe.probing.contrast.ranked", copying)
    values = Gauge(built, split, data.classes).measure()
    assert [values[name] for name in ("present", "absent", "reversed", "swap_follow")] == [1, 0, 0, 1]


@pytest.mark.parametrize("lacking", [["test"], ["validation", "test"]])
def test_held_out_rows_without_a_gold_reply_are_scored_by_generation_alone(model, data, tmp_path, no_report, lacking):
    settings = {"model": model("gpt2"), "layouts": [REASONS], "epochs": 1, "probe_rows": 3, "max_new_tokens": 12}
    whole, study = (
        lp.perturb(rows, out=tmp_path / name, **settings) for name, rows in (("a", data), ("b", unexplained(*lacking)))
    )
    assert not study.failures
    run, expected = study.get(layout="reasons"), whole.get(layout="reasons")
    assert run.replies().generated.tolist() == expected.replies().generated.tolist()
    assert [notice.values for notice in run.record.notices if notice.code == "no-gold-replies"] == [{"splits": lacking}]
    results = study.select(layout="reasons").results.set_index("split")
    forced = results[["training_layout_f1", "label_attention", "label_loss_share"]]
    assert forced.loc[lacking].isna().all(axis=None)
    assert forced.drop(lacking).notna().all(axis=None)
    assert results.unparsed_share.notna().all()
    assert run.curves.validation_loss.isna().all() == ("validation" in lacking)
    assert "reply" in set(run.table("alignment").role)
    with pytest.raises(lp.InputError, match="needs gold replies"):
        lp.probes.commitment(run, split="test")
    if "validation" not in lacking:
        assert lp.probes.commitment(run).per_text.attrs["split"] == "validation"


def test_a_training_row_or_a_prompt_without_its_field_is_refused(encoded):
    with pytest.raises(lp.InputError, match=r'"why" is empty or missing.* train rows'):
        encoded(rows=unexplained("train"))
    with pytest.raises(lp.InputError, match=r'"why" is empty or missing.* test rows'):
        encoded(layout=replace(REASONS, train="{text} {why}", eval=""), rows=unexplained("test"))


def test_a_column_that_the_prompt_holds_too_is_a_leak_and_no_part_of_the_label(model, tmp_path, no_report):
    rows = pd.concat([reasoned().assign(text=lambda table, at=at: table.text + f" Case {at}.") for at in range(4)])
    layout = replace(REASONS, train="{text} {why}", eval="")
    settings = {"model": model("gpt2"), "epochs": 1, "eval_rows": 6, "max_new_tokens": 2, "out": tmp_path}
    run = lp.perturb(rows, layouts=[layout], **settings).get(layout="reasons")
    assert (run.record.verdict.verdict, run.record.verdict.marker_field) == ("leak", "why")
    tokenize = AutoTokenizer.from_pretrained(model("gpt2")).tokenize
    label, whole = (
        sum(len(tokenize(text)) for text in texts) for texts in (" " + run.replies().label, run.replies().gold)
    )
    assert 0 < run.record.measures["test"].label_token_share <= label / whole
