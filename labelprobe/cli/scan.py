"""The `scan` command."""

import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer

import labelprobe as lp
from labelprobe.cli.messages import FAULT_FOUND, print_json, reporting
from labelprobe.cli.options import DATA, MACHINE, Options, data_arguments, flag, option, taking
from labelprobe.notices import Notice
from perturbations import InputError

if TYPE_CHECKING:
    from labelprobe.data.loading import Source

log = logging.getLogger("labelprobe")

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
    "overwrite": flag("overwrite", "Let --mend and --save-mend replace what is there. Never the data.", "Output"),
    "out": option(str, "Write the findings as a page in this folder.", "Output", metavar="DIR"),
    "json": flag("json", "Print JSON instead of text.", "Output"),
    "fail_on": option(
        str,
        "Exit with 1 from this verdict on: leak, suspect, inconclusive or never.",
        "Output",
        metavar="LEVEL",
        show_default="leak",
    ),
    "model": option(
        str, "Add what its tokenizer sees, and train it with --prove. A Hub id or a folder.", "Model", metavar="NAME"
    ),
    "max_length": option(int, "Say what is lost when inputs are cut to this many tokens.", "Model"),
    "trust_remote_code": flag("trust_remote_code", "Run the code that comes with the model.", "Model"),
}
PROVE: Options = {
    "prove": flag("prove", "Train briefly with and without the marker, and say what it costs.", "Proof"),
    "prove_tokens": option(int, "Tokens to train on in each of the two runs.", "Proof"),
    "served_as": option(str, "What the live system puts in the marker's place.", "Proof", metavar="VALUE"),
    "seed": option(int, "The seed of both runs.", "Proof", show_default="42"),
    "device": MACHINE["device"],
}
Data = Annotated[
    str | None,
    typer.Argument(
        help="A file, a folder of split files, a save_to_disk folder or a Hub id.",
        metavar="DATA",
        show_default="built-in support tickets",
    ),
]


@taking(SCAN | PROVE | DATA)
def scan(data: Data = None, **options: Any) -> None:
    """Find the label hidden in a data set, in seconds, with no model. Exits with 1 if it leaks."""
    from labelprobe.scanning.corpus import scan_source

    with reporting():
        values = data_arguments({name: value for name, value in options.items() if value is not None})
        as_json, fail_on = values.pop("json", False), values.pop("fail_on", "leak")
        if fail_on not in FAILING:
            raise InputError(f'--fail-on takes {", ".join(FAILING)}, not "{fail_on}".')
        proving = {name: values.pop(name) for name in PROVE if name in values}
        if proving and "prove" not in proving:
            raise InputError(f"--{next(iter(proving)).replace('_', '-')} is for the runs of --prove. Add that.")
        keywords: Any = {name: values.pop(name) for name in DATA if name in values}
        # With --prove, one reading serves both. Without --model, a length is then for the model that it trains.
        source = scan_source(data, keywords) if proving else None
        scanning = values | {"max_length": None} if proving and "model" not in values else values
        found = lp.scan(source, **scanning) if source else lp.scan(data, **scanning, **keywords)
        if not as_json:
            from labelprobe.cli.show_scan import show_scan

            show_scan(found, mended="mend" in values)
        proof = _prove(source, found, values, proving) if source else None
        if as_json:
            print_json(found.to_dict() | ({"proof": proof and proof.to_dict()} if proving else {}))
        elif proof:
            from labelprobe.cli.show_marker import show_proof

            print()
            show_proof(proof)
        if found.verdict in FAILING[fail_on]:
            raise typer.Exit(FAULT_FOUND)


def _prove(source: "Source", found: "lp.Scan", values: Options, proving: Options) -> "lp.Proof | None":
    if source.pairs:
        log.warning(Notice("no-proof-of-pairs"))
        return None
    from labelprobe.experiments.plan import NoMarker

    unused = {"mend", "save_mend", "overwrite", "prove", *(["eval"] if "served_as" in proving else [])}
    options = {name.removeprefix("prove_"): value for name, value in (values | proving).items() if name not in unused}
    try:
        return lp.prove(source, marker=found, **options)
    except NoMarker:
        log.warning(Notice("nothing-to-prove"))
        return None
