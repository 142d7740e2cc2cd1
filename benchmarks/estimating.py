"""Hold a dry run's estimate against the study itself, each in a process of its own. Run it on a quiet machine.

python benchmarks/estimating.py data/snips data/esnli
"""

import json
import resource
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import labelprobe as lp
from perturbations import Layout


def studies(snips, esnli):
    sample = {"train_per_class": 20, "eval_rows": 70, "epochs": 1}
    reply = {"layouts": [Layout("reasons", reply="Because {explanation} Answer: {label}")], "eval_rows": 30}
    return {
        "the demo": {},
        "distilbert, lab": {
            "data": snips,
            "model": "distilbert/distilbert-base-uncased",
            "head": "lab",
            "cases": [0],
            **sample,
        },
        "distilgpt2, frozen, 7 shots": {"data": snips, "method": "frozen", "shots": 7, "eval_rows": 200},
        "flan-t5-small": {"data": snips, "model": "google/flan-t5-small", "cases": [0, 8], **sample},
        "SmolLM2-135M, a reply": {
            "data": esnli,
            "model": "HuggingFaceTB/SmolLM2-135M",
            "text_column": ["premise", "hypothesis"],
            **sample | reply,
        },
    }


def measured(design, dry_run):
    if dry_run:
        estimate = lp.perturb(**design, dry_run=True).estimate
        return estimate.seconds, estimate.peak_bytes
    started = perf_counter()
    with TemporaryDirectory() as out:
        lp.perturb(**design, out=out, progress=False)
    return perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.


if __name__ == "__main__":
    snips, esnli, *one = sys.argv[1:]
    if one:
        print(json.dumps(measured(studies(snips, esnli)[one[0]], dry_run=one[1] == "estimated")))
        sys.exit()
    print("| study | estimated | measured |\n|---|---|---|")
    for name in studies(snips, esnli):
        commands = ([sys.executable, __file__, snips, esnli, name, kind] for kind in ("estimated", "measured"))
        figures = [json.loads(subprocess.run(command, capture_output=True, check=True).stdout) for command in commands]
        print(f"| {name} |", *(f"{seconds:.0f} s, {peak / 2**30:.1f} GiB |" for seconds, peak in figures), flush=True)
