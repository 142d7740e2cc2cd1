"""The `scan` command."""

import json
from typing import Annotated, Any

import typer

import labelprobe as lp
from labelprobe.cli.data_options import DATA, data_arguments
from labelprobe.cli.declaring import Options, flag, option, taking
from labelprobe.cli.messages import FAULT_FOUND, reporting
from perturbations import InputError

# The verdicts that each level of --fail-on turns into exit status 1.
FAILING = {
    "leak": ("leak",),
    "suspect": ("leak", "suspect"),
    "inconclusive": ("leak", "suspect", "inconclusive"),
    "never": (),
}
SCAN: Options = {
    "eval": option(str, "Prompts as they will be served, without labels.", "Data", metavar="FILE"),
    "mend": option(str, "Write a copy without the leaks, in the same format.", "Output", metavar="FILE"),
    "save_mend": option(
        str, "Save the mend, to apply to live inputs.", "Output", metavar="FILE", show_default="beside the copy"
    ),
    "out": option(str, "Write the findings as a page in this folder.", "Output", metavar="DIR"),
    "json": flag("json", "Print JSON instead of text.", "Output"),
    "fail_on": option(
        str,
        "Exit with 1 from this verdict on: leak, suspect, inconclusive or never.",
        "Output",
        metavar="LEVEL",
        show_default="leak",
    ),
    "model": option(str, "Add what this model's tokenizer sees. A Hub id or a folder.", "Model", metavar="NAME"),
    "max_length": option(int, "Say what is lost when inputs are cut to this many tokens.", "Model"),
    "trust_remote_code": flag("trust_remote_code", "Run the code that comes with the model.", "Model"),
}
Source = Annotated[
    str | None,
    typer.Argument(
        help="A file, a folder of split files, a save_to_disk folder or a Hub id.",
        metavar="DATA",
        show_default="built-in support tickets",
    ),
]


@taking(SCAN | DATA)
def scan(data: Source = None, **options: Any) -> None:
    """Find the label hidden in a data set, in seconds, with no model. Exits with 1 if it leaks."""
    with reporting():
        values = data_arguments({name: value for name, value in options.items() if value is not None})
        as_json, fail_on = values.pop("json", False), values.pop("fail_on", "leak")
        if fail_on not in FAILING:
            raise InputError(f'--fail-on takes {", ".join(FAILING)}, not "{fail_on}".')
        found = lp.scan(data, **values)
        if as_json:
            print(json.dumps(found.to_dict(), indent=1))
        else:
            from labelprobe.cli.show_scan import show_scan

            show_scan(found, mended="mend" in values)
        if found.verdict in FAILING[fail_on]:
            raise typer.Exit(FAULT_FOUND)
