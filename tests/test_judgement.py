"""The three questions are answered alike wherever they are asked."""

import json
import re
import shlex

import pytest
from forged import Forge
from test_report_markers import LEANING, MARKER, SOUND

from labelprobe.cli.terminal import reporting
from labelprobe.examining.results import Proof
from labelprobe.judgement import Score, judge_leaning
from labelprobe.notices import Notice
from labelprobe.store.conditions import leaning_advice
from labelprobe.store.record import FORMAT, Measures
from labelprobe.store.results import judge_outcome


@pytest.mark.parametrize(("share", "leaning", "outcome"), [(0.04, "does not lean", "held"), (0.3, "leans", "degraded")])
def test_a_run_that_leans_on_its_marker_has_not_held(share, leaning, outcome):
    scores = dict.fromkeys(("macro_f1", "macro_f1_without_marker", "training_layout_f1"), 0.9)
    run = Measures.model_construct(**scores, chance=0.25, chance_sd=0.01, swap_follow=share)
    assert judge_leaning(0.9, 0.25, {}, Score(share, share - 0.03, share + 0.03)) == leaning
    assert judge_outcome(run, None).outcome == outcome


@pytest.mark.parametrize(
    ("notice", "doubted"),
    [(Notice("data-may-leak", finding="Long texts are spam."), True), (Notice.of("The data leaks. Or not."), False)],
)
def test_an_all_clear_depends_on_a_notices_code_and_not_on_its_words(tmp_path, notice, doubted):
    forge = Forge(tmp_path)
    path = forge.add() / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT, "notices": [notice.to_dict()]}))
    assert ("The data itself may leak it" in forge.study().finding) == doubted


def test_advice_names_commands_that_run_and_no_flag_in_python(cli):
    def advice():
        return f"{leaning_advice(LEANING)} {Proof(MARKER, 'bert', 'test', LEANING, SOUND, 800, 50, 12.0).advice}"

    assert "--" not in advice()
    with reporting():
        commands = re.findall(r"\blabelprobe ([^.,)]+)", advice())
    assert len(commands) == 2
    for command in commands:
        cli(*shlex.split(command))
