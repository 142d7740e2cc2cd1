"""The command line. Each command parses its options, calls its Python twin and prints.

So that --help is quick, the files here import what is heavy inside the functions that need it.
"""

import atexit
import gc
import io
import os
import shlex
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import labelprobe as lp
from labelprobe.cli import data, examine, scan, study
from labelprobe.cli.options import Command
from labelprobe.experiments.command import COMMAND_LINE

# The commands as --help lists them: by the job that they do, each with an example.
JOBS: dict[str, dict[Callable[..., None], str]] = {
    "I have data": {
        scan.scan: "tickets.csv --mend mended.csv",
        data.data: "pairs.csv --text-column premise --text-column hypothesis",
        data.audit: "rows.jsonl --model distilbert/distilgpt2",
    },
    "I have a trained model": {
        examine.examine: "tickets.csv --model my-model --marker auto",
        examine.repair: "tickets.csv --model my-model --marker auto --out cured",
    },
    "I study how labels leak": {
        study.perturb: "reviews.csv --cases 0,8 --out out/reviews",
        study.matrix: "reviews.csv --seeds 42-44 --out out/reviews",
        study.run: "study.toml --out out/study",
        study.probe: "out/reviews --probes patching,ablation",
        study.predict: "out/reviews/runs/KEY new.csv --out predictions.csv",
        study.report: "out/reviews --margin 0.01",
    },
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for job, examples in JOBS.items():
    for command, example in examples.items():
        app.command(cls=Command, rich_help_panel=job, epilog=f"Example: labelprobe {command.__name__} {example}")(
            command
        )


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"labelprobe {lp.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the label that got into your training inputs, see what it costs, and cure the model."""


def main() -> None:
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        # A thread that spins while it waits takes the core from the one that it waits for, when other programs run.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="3000")
    # PyTorch and its kin make a million objects as they load, and at Python's usual pace each is looked at many times.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that cannot show a class's name.
    COMMAND_LINE.set(shlex.join(["labelprobe", *sys.argv[1:]]))
    app(prog_name="labelprobe")
