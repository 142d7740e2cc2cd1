from collections import Counter
from random import Random

import pytest

from perturbations import CASES, InputError, Layout, Role, Wording, choose_forms, draw_shown
from perturbations.wording import detect_language, read_wording

ENGLISH = Wording.builtin("en")
FORMS = choose_forms(["sport", "money"], ENGLISH)
CUE, LEAD = "The predicted category is:", "The ground truth category is:"


def joined(segments):
    return "".join(segment.text for segment in segments)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (0, f"T {CUE} 1"),
        (1, f"{LEAD} 1\nT {CUE} [MASK]"),
        (4, f"T {CUE} one"),
        (5, f"{LEAD} one\nT {CUE} [MASK]"),
        (6, f"T {CUE} money category"),
        (7, f"{LEAD} money category\nT {CUE} [MASK]"),
        (8, f"T {CUE} 1."),
    ],
)
def test_cases_read_as_in_the_paper(case, expected):
    assert joined(CASES[case].render("T", FORMS, 1)) == expected
    assert joined(CASES[case].render("T", FORMS)) == f"T {CUE} [MASK]"


def test_a_users_template_gets_roles_and_an_evaluation_template():
    layout = Layout("quoted", 'Review {{1}}: {text} Answer: "{label}"')
    assert layout.eval == 'Review {{1}}: {text} Answer: "{slot}'
    assert layout.render("a {b}", FORMS, 0) == [
        (Role.INSTRUCTION, "Review {1}:"),
        (Role.TEXT, " a {b}"),
        (Role.CUE, ' Answer: "'),
        (Role.LABEL, "0"),
        (Role.TRAILER, '"'),
    ]


@pytest.mark.parametrize(
    ("train", "evaluation", "message"),
    [
        ("{label} {text}", "", "needs an evaluation"),
        ("{label}", "", "exactly once"),
        ("{text!r} {label}", "", "none of"),
        ("{text} {", "", "unmatched brace"),
        ("{text} {label}", "{text} {label}", "unknown at evaluation"),
    ],
)
def test_bad_templates_name_the_fault(train, evaluation, message):
    with pytest.raises(InputError, match=message):
        Layout("mine", train, evaluation)


@pytest.mark.parametrize(("reliability", "gold_share"), [(1, 1), (0.5, 0.625), (0, 0.25)])
def test_reliability_sets_how_often_the_gold_class_is_shown(reliability, gold_share):
    random = Random(0)
    shown = Counter(draw_shown(2, 4, reliability, random) for _ in range(8000))
    assert shown[2] / 8000 == pytest.approx(gold_share, abs=0.02)


def test_a_wording_file_overrides_only_its_keys(tmp_path):
    path = tmp_path / "wording.toml"
    path.write_bytes(
        '\ufeffcue = " Topic: "\r\n[classes.money]\r\ncode = "0"\r\nparaphrase = "on\xa0cash"\r\n'.encode()
    )
    wording = ENGLISH.updated(read_wording(path))
    forms = choose_forms(["sport", "money"], wording)
    assert (wording.cue, wording.lead) == ("Topic:", LEAD)
    assert (forms.codes, forms.paraphrases) == (("1", "0"), ("sport category", "on cash"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"que": "x"}, 'no key "que"'),
        ({"cue": 3}, "cue must be text"),
        ({"instructions": {"list": "{clases}"}}, "unknown field"),
        ({"classes": {"sprot": {"code": "S"}}}, 'forms for "sprot"'),
        ({"classes": {"sport": {"code": "ball game"}}}, 'class "sport" takes 2 tokens.*head=.answer'),
        ({"classes": {"sport": {"code": "S"}, "money": {"synonym": "S"}}}, '"money" is the same token.*"sport"'),
    ],
)
def test_bad_wording_names_the_key_or_the_class(changes, message):
    with pytest.raises(InputError, match=message):
        choose_forms(["sport", "money"], ENGLISH.updated(changes))


@pytest.mark.parametrize(
    ("classes", "fault"), [(["0", "1"], "numbers"), (["Ab", "aB"], "alike"), (["ok", "unknown"], "unknown")]
)
def test_unusable_names_give_paraphrases_from_synonyms(classes, fault):
    forms = choose_forms(classes, ENGLISH, lambda word: None if word == "unknown" else word.lower().split())
    assert forms.paraphrases == ("zero category", "one category")
    assert (forms.name_fault, forms.example) == (fault, "zero category")


def test_language_follows_the_script():
    assert detect_language(["轮椅坡道的高度大于 0.1 m"]) == "zh"
    assert detect_language(["The word 你好 is a greeting"]) == "en"
