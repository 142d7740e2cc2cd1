"""What every command does with its options."""

import pytest
from typer.main import get_command

from labelprobe.cli import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_an_option_that_takes_one_value_is_refused_twice(cli, name):
    options = [each for each in COMMANDS[name].params if each.opts[0].startswith("--")]
    single = [each.opts[0] for each in options if not (each.multiple or each.is_flag)]
    for flag in (single[0], single[-1]):
        assert f"error: {flag} is given 2 times" in cli(name, flag, "1", f"{flag}=2", status=2).stderr


def test_a_list_is_told_to_use_commas_and_repeatable_options_still_repeat(cli, tmp_path):
    assert "with commas" in cli("perturb", "--cases", "1", "--cases", "8", status=2).stderr
    (tmp_path / "a.csv").write_text("a,b,label\n" + "".join(f"x{at},y{at},{at % 2}\n" for at in range(20)))
    assert "a, b" in cli("data", tmp_path / "a.csv", "--text-column", "a", "--text-column", "b").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["probe", "out", "--where", "seed=1", "--where", "seed=2"],
        ["run", "study.toml", "--data", "seed=a.csv", "--data", "seed=b.csv"],
        ["data", "--class-names", "seed=a,seed=b"],
    ],
)
def test_a_name_takes_one_value(cli, arguments):
    assert 'has "seed" twice' in cli(*arguments, status=2).stderr
