"""Pairs, columns, choices and further test sets, from the template to the stored run."""

import json
from unittest import mock

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import labelprobe as lp
from labelprobe.encoding.content import Content, FieldTokens
from labelprobe.models.training import Fit
from perturbations import Layout

SHORT = {"epochs": 1, "probe_rows": 4, "progress": False}
EXPLAINED = Layout(
    "why", "{question.stem} {choices} Because {why} Answer: {label}", "{question.stem} {choices} Answer: {slot}"
)


@pytest.fixture(scope="module")
def pairs():
    return lp.load_task(tiny.pair_frame())


@pytest.fixture(scope="module")
def questions():
    return lp.load_task(tiny.choice_frame(), text_column="question.stem", choices_column="question.choices")


def test_a_pair_is_what_the_tokenizer_makes_of_one(planned, pairs):
    example = pairs.splits["test"].examples[0]
    for family in ("bert", "roberta", "gpt2"):
        plan, _, pretrained = planned(family, data=pairs, head="lab")
        (encoded,), tokenizer = plan.prompt.encode(pretrained.vocabulary, [example]), pretrained.vocabulary.tokenizer
        texts = [example.text] if family == "gpt2" else [example.fields["premise"], example.fields["hypothesis"]]
        assert list(encoded.ids) == tokenizer(*texts)["input_ids"]
        assert list(dict.fromkeys(filter(None, encoded.fields))) == ["premise", "hypothesis"]


@pytest.mark.parametrize("family", ["gpt_neox", "bert"])
def test_the_cases_have_the_same_verdicts_on_pairs_and_choices(model, task, pairs, questions, family):
    plain, *others = (lp.perturb(d, model=model(family), head="both", dry_run=True) for d in (task, pairs, questions))
    for other in others:
        assert other.verdicts.verdict.tolist() == plain.verdicts.verdict.tolist()
    assert others[0].fits == plain.fits


def test_a_template_with_choices_is_running_text(planned, questions):
    plan, sample, pretrained = planned("gpt_neox", data=questions, layout=EXPLAINED)
    example = sample.splits["train"].examples[1]
    (encoded,) = plan.prompt.encode(pretrained.vocabulary, [example])
    options = "\n".join(f"{letter}. {option}" for letter, option in zip("ABC", example.choices, strict=True))
    assert list(encoded.ids[:-1]) == pretrained.vocabulary.tokenizer(f"{example.text} {options} Answer:")["input_ids"]
    assert plan.codes == ("A", "B", "C", "D")


def test_a_field_that_is_read_in_training_alone_is_never_safe(planned, pairs):
    layout = Layout("noted", "{premise} {note} So: {label}", "{premise} So: {slot}")
    plan = planned("gpt2", data=pairs, layout=layout).plan
    assert plan.verdict.verdict != "safe"
    assert any('trains with "note" and is scored without' in notice for notice in plan.notices)
    assert planned("gpt2", data=pairs, layout=Layout("half", "{premise} So: {label}")).plan.verdict.verdict == "safe"


def test_a_field_after_the_answer_is_safe_in_a_decoder_alone(planned, pairs):
    layout = Layout("after", "{premise} So: {label} since {note}")
    plan = planned("gpt2", data=pairs, layout=layout).plan
    assert plan.verdict.verdict == "safe" and not any("scored without" in notice for notice in plan.notices)
    layout = Layout("after", "{premise} So: {slot} since {note}")
    assert planned("bert", data=pairs, layout=layout).plan.verdict.verdict != "safe"


def test_fields_after_the_answer_train_once_with_the_weights_that_each_would_get(model, pairs, tmp_path, no_report):
    endings = {"plain": "", "noted": " since {note}", "paired": " {hypothesis}"}
    layouts = [Layout(name, "{premise} So: {label}" + ending) for name, ending in endings.items()]
    options = {"model": model("gpt2"), **SHORT}
    with mock.patch.object(Fit, "run", autospec=True, side_effect=Fit.run) as fitted:
        study = lp.perturb(pairs, layouts=layouts, out=tmp_path / "shared", **options)
    assert (len(study.runs), fitted.call_count) == (4, 2)
    alone = lp.perturb(pairs, layouts=layouts[1:2], share=False, out=tmp_path / "alone", **options).get(layout="noted")
    assert alone.checkpoint_files("last") == study.get(layout="noted").checkpoint_files("last")


def test_a_field_after_the_answer_that_cuts_the_text_is_a_mismatch(planned):
    rows = tiny.frame().assign(note=lambda rows: rows.text[::-1].to_numpy())
    data = lp.load_task(rows.assign(text=(rows.text + " ") * 6))
    after, plain = (
        planned("gpt2", data=data, layout=Layout("mine", "{text} So: {label}" + ending), max_length=48).plan
        for ending in (" {note}", "")
    )
    assert after.verdict.verdict == "mismatch" and after.fit != plain.fit


def test_an_unknown_or_empty_field_is_named(planned):
    rows = tiny.pair_frame()
    with pytest.raises(lp.InputError, match=r'no column "lable".*"note"'):
        planned("gpt2", data=lp.load_task(rows), layout=Layout("typo", "{text} {lable}"))
    rows.loc[4, "note"] = " "
    with pytest.raises(lp.InputError, match=r'row 5: "note" is empty'):
        planned("gpt2", data=lp.load_task(rows), layout=Layout("noted", "{text} {note} {label}"))


def test_a_key_follows_the_fields_that_are_used_and_no_others(planned, pairs):
    changed = lp.load_task(tiny.pair_frame().assign(note="Another note"))
    noted = Layout("noted", "{text} {note} {label}")
    one, other = (planned("gpt2", data=data, layout=noted).plan for data in (pairs, changed))
    assert one.key != other.key and one.fit != other.fit
    assert one.baseline == other.baseline == planned("gpt2", data=changed).plan.key


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(6, 90))
def test_cutting_takes_from_the_longest_and_ignores_the_order(lengths, room):
    def kept(sizes):
        return [len(own.ids) for (own,) in Content([[FieldTokens((1,) * size)] for size in sizes]).cut(room)]

    cut = kept(lengths)
    assert min(sum(lengths), room - len(lengths) + 1) <= sum(cut) <= room
    assert all(left in (size, max(cut)) for size, left in zip(lengths, cut, strict=True))
    assert kept(lengths[::-1]) == cut[::-1]


@pytest.mark.parametrize(("head", "loss"), [("lab", None), ("voc", None), ("voc", "full-vocab"), ("answer", None)])
def test_absent_options_are_never_predicted_or_shown(model, questions, tmp_path, no_report, head, loss):
    settings = SHORT | ({"loss": loss} if loss else {})
    run = lp.perturb(questions, model=model("gpt_neox"), head=head, cases=[3], out=tmp_path, **settings).get(case=3)
    counts = np.array([len(options) for options in run.task.splits["test"].choices])
    assert set(counts) == {2, 3, 4}
    table, use = run.table("predictions", "test"), run.table("label_use", "test")
    assert all(
        (np.stack(table[column])[:, 0] < counts).all() for column in ("predicted", "predicted_in_training_layout")
    )
    assert (use.swapped_to < counts[use.row]).all()
    found = lp.predict(run, tiny.choice_frame().query("split == 'test'").drop(columns="answerKey"))
    assert found.filter(like="score_").notna().sum(axis=1).tolist() == counts.tolist()
    assert found.prediction.tolist() == run.predictions().prediction.tolist()


def test_attention_and_attribution_are_given_by_field(model, questions, tmp_path, no_report):
    run = lp.perturb(questions, model=model("gpt_neox"), layouts=[EXPLAINED], out=tmp_path, **SHORT).get(layout="why")
    table = lp.probes.attention(run, by_field=True).table
    assert set(table.query("role == 'text'").field) == {"question.stem", "choices", "why"}
    assert table.groupby(["layer", "head"]).attention.sum().tolist() == pytest.approx([1] * 8)
    by_role = lp.probes.attention(run).table.query("role == 'text'").attention
    assert by_role.sum() == pytest.approx(table.query("role == 'text'").attention.sum())
    shares = lp.probes.attribution(run, texts=2).table.query("measure == 'share by field'")
    assert set(shares.field) == {"question.stem", "choices", "why"}
    assert lp.probe(tmp_path, where={"layout": "why"}, texts=3, onset_steps=1).get(layout="why").skipped_probes() == []


def test_a_further_test_set_is_added_without_training(cli, model, tmp_path, no_report, monkeypatch):
    rows = tiny.pair_frame()
    rows.to_csv(tmp_path / "pairs.csv", index=False)
    rows.query("split == 'test'").drop(columns="split").to_csv(tmp_path / "copy.csv", index=False)
    rows.query("split == 'train'").drop(columns="split").to_csv(tmp_path / "other.csv", index=False)
    command = "perturb", tmp_path / "pairs.csv", "--model", model("bert"), "--cases", 1, "--epochs", 1, "--json"
    command += "--out", tmp_path / "out"
    before = json.loads(cli(*command).stdout)
    monkeypatch.setattr(Fit, "run", None)
    after = json.loads(cli(*command, "--also-eval", f"revised={tmp_path / 'copy.csv'}").stdout)
    for row in (*before, *after):
        del row["notices"]  # They are what each command printed.
    assert [row for row in after if row["split"] != "revised"] == before
    revised, test = ([{**row, "split": ""} for row in after if row["split"] == name] for name in ("revised", "test"))
    assert revised == test
    run = lp.load_study(tmp_path / "out").get(case=1)
    assert run.predictions("revised").equals(run.predictions("test"))
    assert lp.probes.logit_lens(run, split="revised", texts=2).per_text.attrs["split"] == "revised"
    assert "of other rows" in cli(*command, "--also-eval", f"revised={tmp_path / 'other.csv'}", status=2).stderr


def test_predict_reads_the_column_that_the_run_was_trained_on(model, tmp_path, no_report):
    rows = tiny.frame().assign(body=lambda rows: rows.text, text="Nothing to see")
    run = lp.perturb(rows, text_column="body", model=model("gpt2"), cases=[], out=tmp_path, **SHORT).get()
    test = rows.query("split == 'test'")
    np.testing.assert_allclose(
        lp.predict(run, test).filter(like="score_"), np.stack(run.table("predictions", "test").scores), atol=1e-4
    )
    with pytest.raises(lp.InputError, match="body"):
        lp.predict(run, test.drop(columns="body"))


def test_a_study_file_takes_pairs_methods_and_further_sets(model, tmp_path, no_report):
    tiny.pair_frame().to_csv(tmp_path / "pairs.csv", index=False)
    tiny.pair_frame().tail(6).drop(columns="split").to_csv(tmp_path / "more.csv", index=False)
    (tmp_path / "study.toml").write_text(
        f'models = ["{model("bert")}"]\nstrategies = ["lab-dir-excl"]\n[settings]\nepochs = 1\n'
        '[vary]\nmethod = ["head", "full"]\n[[data]]\nsource = "pairs.csv"\ntext_column = ["hypothesis", "premise"]\n'
        'also_eval = { more = "more.csv" }\n'
    )
    study = lp.run(tmp_path / "study.toml", out=tmp_path / "out", progress=False)
    assert dict(study.results.query("split == 'more'")[["method", "lr"]].to_numpy()) == {"head": 1e-3, "full": 5e-5}
    assert study.runs[0].task.text_columns == ("hypothesis", "premise")
