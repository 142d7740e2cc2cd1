"""Sweeps of a label's offset, position, reliability and coverage."""

import json
from random import Random

import pytest
import tiny

import labelprobe as lp
from labelprobe.encoding.prompt import Shown
from perturbations import CASES, Layout, Role
from perturbations.sweeps import curve_of, swept


def shown(item, row=0):
    plan, sample, pretrained = item
    example = sample.splits["train"].examples[row]
    return plan.prompt.encode(pretrained.vocabulary, [example], [Shown.everywhere(example.target)])[0]


@pytest.mark.parametrize(
    ("offset", "verdict", "route"), [(0, "safe", None), (1, "leak", "self"), (4, "leak", "attention")]
)
def test_an_offset_is_that_many_tokens_after_the_label(planned, offset, verdict, route):
    item = planned("gpt2", layout=swept(CASES[0], "offset", offset))
    encoded = shown(item)
    assert len(encoded.ids) - 1 - encoded.roles.index(Role.LABEL) == offset
    assert (item.plan.verdict.verdict, item.plan.verdict.route) == (verdict, route)


@pytest.mark.parametrize(
    ("base", "name", "value", "case"),
    [(0, "offset", 0, None), (0, "offset", 1, 8), (1, "position", 0, 1), (0, "coverage", 0.5, None)],
)
def test_a_point_that_the_model_cannot_tell_from_a_case_shares_its_fit(planned, base, name, value, case):
    assert planned("gpt2", layout=swept(CASES[base], name, value)).plan.fit == planned("gpt2", case).plan.fit


def test_every_other_point_has_a_fit_of_its_own(planned):
    points = [swept(CASES[1], name, value) for name in ("position", "coverage", "reliability") for value in (0.25, 0.5)]
    assert len({planned("gpt2", layout=layout).plan.fit for layout in [CASES[1], *points]}) == 7


@pytest.mark.parametrize("position", [0.25, 0.5, 0.75, 1])
@pytest.mark.parametrize("pairs", [False, True])
def test_a_position_puts_the_label_between_words_and_loses_none(planned, position, pairs):
    data = lp.load_task(tiny.pair_frame(), text_column=["premise", "hypothesis"]) if pairs else None
    item = planned("gpt2", data=data, layout=swept(CASES[1], "position", position))
    encoded, words = shown(item), item.task.splits["train"].texts[0].split()
    label_at = encoded.roles.index(Role.LABEL)
    whole = item.pretrained.vocabulary.decode(encoded.ids)
    before = whole.partition(" The ground")[0].split()
    after = item.pretrained.vocabulary.decode(encoded.ids[label_at + 1 :]).partition(" The predicted")[0].split()
    assert before + after == words
    assert len(before) == pytest.approx(position * len(words), abs=2 if pairs else 0.5)


def test_a_row_is_covered_in_every_epoch_or_in_none_and_then_looks_as_it_does_in_use(planned):
    def covered(coverage, seed):
        plan, sample, pretrained = planned("gpt2", data=data, layout=swept(CASES[1], "coverage", coverage))
        examples, random = sample.splits["train"].examples, Random(seed)
        drawn = plan.prompt.encode(
            pretrained.vocabulary, examples, [plan.prompt.draw(e.target, random) for e in examples]
        )
        in_use = plan.prompt.encode(pretrained.vocabulary, examples)
        assert all((Role.LABEL in one.roles) != (one == bare) for one, bare in zip(drawn, in_use, strict=True))
        return {at for at, one in enumerate(drawn) if Role.LABEL in one.roles}

    data = lp.load_task()
    quarter, half = covered(0.25, 0), covered(0.5, 0)
    assert quarter < half == covered(0.5, 1)
    assert len(half) / len(data.splits["train"]) == pytest.approx(0.5, abs=0.1)


def test_the_points_of_one_sweep_lie_on_one_curve():
    assert swept(CASES[1], "reliability", 0) is CASES[3]
    assert len({curve_of(swept(CASES[1], "reliability", value), "reliability") for value in (0, 0.5, 1)}) == 1
    assert curve_of(swept(CASES[1], "coverage", 0.5), "reliability") != curve_of(CASES[1], "reliability")
    assert curve_of(CASES[0], "offset") is None


def test_a_sweep_is_the_same_on_the_command_line_in_python_and_in_a_study_file(cli, model):
    sweep, expected = (
        {"offset": [0, 2], "coverage": [0.5, 1]},
        ["excl", "case-0-offset-0", "case-0-offset-2", "case-1-coverage-0.5", "case-1"],
    )
    flags = ["--sweep", "offset=0,2", "--sweep", "coverage=0.5,1", "--dry-run", "--json"]
    assert [row["layout"] for row in json.loads(cli("perturb", "--model", model("gpt2"), *flags).stdout)] == expected
    study = {"models": [model("gpt2")], "strategies": ["voc-dir-incl"], "sweep": sweep}
    for preview in (lp.perturb(model=model("gpt2"), sweep=sweep, dry_run=True), lp.run(study, dry_run=True)):
        assert preview.verdicts.layout.tolist() == expected


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"sweep": {"length": [1]}}, 'no sweep "length"'),
        ({"sweep": {"offset": [0.5]}}, "a number of tokens"),
        ({"sweep": {"coverage": [2]}}, "coverage is a share"),
        ({"sweep": {"position": []}}, "takes a list of numbers"),
        ({"sweep": {"offset": [1]}, "cases": [1]}, "needs a label after the text"),
        ({"sweep": {"position": [1]}, "layouts": [Layout("mine", "{text} {label}")]}, "needs a label before the text"),
    ],
)
def test_a_sweep_that_cannot_be_made_gets_a_message(design, message):
    with pytest.raises(lp.InputError, match=message):
        lp.perturb(dry_run=True, **design)


def test_an_offset_follows_each_label_of_a_multi_label_task(planned, multi_task):
    offset, case = (
        planned("gpt2", data=multi_task, layout=layout) for layout in (swept(CASES[0], "offset", 1), CASES[8])
    )
    assert shown(offset).ids == shown(case).ids
