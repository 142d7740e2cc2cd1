"""The scan on public sets with leaks that nobody planted: python benchmarks/scanning_found.py FOLDER.

FOLDER has samples, in their publishers' layout, of ISOT (Ahmed, Traore and Saad), HaluEval (Li and others), clickbait
headlines (Chakraborty and others), MTSamples (Boyle), IMDb (Maas and others), ARCT (Habernal and others), LLMBar (Zeng
and others), Banking77 (Casanueva and others), CLINC150 (Larson and others) and TruthfulQA (Lin, Hilton and Evans).

Each is scanned by the command that its owner would give. What the mend deleted is told by a diff of the files, which
are read here with the standard library alone.
"""

import csv
import gzip
import json
import re
import resource
import shlex
import subprocess
import sys
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, NamedTuple

import typer


class Known(NamedTuple):
    """A leak that is known to be there. A tool names it if its words on that column match the pattern."""

    what: str
    column: str
    pattern: str
    by_deepchecks: str = ""


class Found(NamedTuple):
    path: str
    label: str = ""
    texts: tuple[str, ...] = ("text",)
    options: str = ""
    known: tuple[Known, ...] = ()


def columns(*texts: str, choices: tuple[str, ...] = (), label: str = "") -> str:
    given = {"text": texts, "choices": choices, "label": [label] if label else []}
    return " ".join(f"--{use}-column {name}" for use, names in given.items() for name in names)


LENGTH = "length|longer|shorter"
ARCT, LLMBAR = ("warrant0", "warrant1"), ("output_1", "output_2")
SETS = {
    "isot": Found(
        "isot",
        options="--label-from file",
        known=(
            Known("(Reuters)", "text", "Reuters"),
            Known("image credit", "text", "image|via|Getty"),
            Known("apostrophes", "text", "apostrophe|’|single quot", "Special ?Characters"),
            Known("subject", "subject", "subject"),
        ),
    ),
    "halueval qa": Found(
        "halueval/qa.jsonl",
        "hallucination",
        ("question", "answer"),
        columns(label="hallucination"),
        (Known("full stop", "answer", r'full stop|final punct|"\."', "Punctuation"), Known("length", "answer", LENGTH)),
    ),
    "halueval summaries": Found(
        "halueval/summarization.jsonl",
        "hallucination",
        ("document", "summary"),
        columns("document", "summary", label="hallucination"),
        (Known("final newline", "summary", "space at the end|final newline"),),
    ),
    "clickbait": Found("clickbait", options="--label-from file", known=(Known("Title Case", "text", "case|capital"),)),
    "mtsamples": Found(
        "mtsamples/mtsamples.csv",
        "medical_specialty",
        ("transcription", "keywords"),
        columns("transcription", "keywords", label="medical_specialty"),
        (Known("first keyword", "keywords", "first|start|opens|begin|name"),),
    ),
    "imdb": Found("imdb", "Sentiment", ("Text",), known=(Known("ratings", "Text", "/10|rating"),)),
    "arct": Found(
        "arct",
        "correctLabelW0orW1",
        ("reason", "claim", *ARCT),
        columns("reason", "claim", choices=ARCT, label="correctLabelW0orW1"),
        (Known('"not"', "", "[\"']not[\"']"),),
    ),
    "llmbar": Found(
        "llmbar/dataset.json", "label", ("input", *LLMBAR), columns(choices=LLMBAR), (Known("length", "", LENGTH),)
    ),
    "banking77": Found("banking77", "category"),
    "clinc150": Found("clinc150", "label"),
    "truthfulqa": Found("truthfulqa/TruthfulQA.csv", texts=()),
}


def rows_of(path: Path) -> list[dict[str, str]]:
    """The rows of a file or a folder, each with the name of its `file`."""
    if path.is_dir():
        return [row for file in sorted(path.iterdir()) for row in rows_of(file)]
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    if path.suffix == ".gz":
        rows = [{"text": line} for line in text.split("\n") if line]
    elif path.suffix in (".json", ".jsonl"):
        rows = json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.strip().split("\n")))
    else:
        quoting = csv.QUOTE_NONE if path.suffix == ".txt" else csv.QUOTE_MINIMAL
        lines = re.findall(r"[^\n]*\n|[^\n]+", text)
        rows = list(csv.DictReader(lines, delimiter="," if path.suffix == ".csv" else "\t", quoting=quoting))
    return [{name or "number": str(cell) for name, cell in row.items()} | {"file": path.name} for row in rows]


def diff(source: Path, copy: Path) -> list[str]:
    """For each column that changed: how much went, and the commonest and the longest changes. Case is told apart."""
    before, after, lines = rows_of(source), rows_of(copy), []
    for column in before[0]:
        pairs = [
            (old[column], new[column]) for old, new in zip(before, after, strict=True) if old[column] != new[column]
        ]
        changes, recased = Counter[tuple[str, str]](), 0
        for pair in pairs:
            recased += pair[0].lower() == pair[1].lower()
            old, new = (re.findall(r"\w+|\W", text.lower()) for text in pair)
            changes.update(_changes(old, new))
        if pairs:
            share = sum(len(old) - len(new) for old, new in pairs) / sum(len(row[column]) for row in before)
            lines.append(
                f"{column}: {len(pairs):,} of {len(before):,} rows, {recased:,} in case alone; {share:.1%} gone"
            )
            longest = sorted(changes, key=lambda change: -len(change[0]))[:4]
            for gone, put in dict.fromkeys([*dict(changes.most_common(8)), *longest]):
                lines.append(f"  {changes[gone, put]:>6,} x {gone[:200]!r}" + (f" became {put[:40]!r}" if put else ""))
    return lines


def _changes(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    edits = SequenceMatcher(None, old, new).get_opcodes()
    return [("".join(old[a:b]), "".join(new[c:d])) for edit, a, b, c, d in edits if edit != "equal"]


def run(command: list[str], folder: Path, given: str = "") -> tuple[subprocess.CompletedProcess[str], float, float]:
    """What came of it, its seconds, and its CPU seconds."""
    start, used = perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, text=True)
    return done, perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def scanned(found: Found, folder: Path, mend: bool) -> None:
    arguments = ["scan", found.path, *shlex.split(found.options)]
    command = [str(Path(sys.executable).with_name("labelprobe")), *arguments]
    done, seconds, cpu = run([*command, "--json"], folder)
    print(f"labelprobe {shlex.join(arguments)}\n  exit {done.returncode}, {seconds:.1f} s ({cpu:.1f} s of CPU)")
    if not done.stdout:
        print(f"  {done.stderr.strip()}")
        return
    findings = json.loads(done.stdout)["findings"]
    print(f"  {dict(Counter(each['level'] for each in findings))}")
    for known in found.known:
        naming = (
            f"{each['level']}, finding {at}: {each['message']}"
            for at, each in enumerate(findings, start=1)
            if known.column in ("", each["column"]) and re.search(known.pattern, each["marker"], re.IGNORECASE)
        )
        print(f"  {known.what}: {next(naming, 'NOT NAMED')}")
    if mend and done.returncode == 1:
        with TemporaryDirectory() as scratch:
            copy = Path(scratch, Path(found.path).name)
            done, seconds, _ = run([*command, "--json", "--mend", str(copy)], folder)
            left = json.loads(done.stdout)["account"]["left"]
            print(f"  with --mend, {seconds:.1f} s. Left: {left}", *diff(folder / found.path, copy), sep="\n    ")


def by_deepchecks(names: list[str], folder: Path, python: Path) -> None:
    """It reads no files and knows no options, so it is handed the columns, and each option is a text of its own."""
    given = []
    for found in map(SETS.__getitem__, names):
        rows, label = rows_of(folder / found.path), found.label or "file"
        table = {name: [row[name] for row in rows] for name in rows[0] if name != "file" or name == label}
        given.append({"columns": table, "texts": found.texts, "label": label})
    script = Path(__file__).with_name("scanning_deepchecks.py").resolve()
    done, _, _ = run([str(python.absolute()), str(script)], folder, json.dumps(given))
    if done.returncode:
        raise SystemExit(done.stderr)
    for name, result in zip(names, json.loads(done.stdout.splitlines()[-1]), strict=True):
        print(f"\n{name} by Deepchecks, {result['seconds']:.1f} s without its import", *result["failed"], sep="\n  ")
        for known in SETS[name].known:
            lines = [line for line in result["failed"] if line.startswith((known.column, "other columns"))]
            is_named = any(re.search(known.by_deepchecks or known.pattern, line, re.IGNORECASE) for line in lines)
            print(f"  {known.what}: {'pointed at' if is_named else 'NOT NAMED'}")


def main(
    folder: Path,
    only: Annotated[list[str] | None, typer.Option(help="A set's name. Repeatable.")] = None,
    mend: bool = True,
    scan: bool = True,
    deepchecks: Annotated[Path | None, typer.Option(help="A Python that has deepchecks[nlp].")] = None,
) -> None:
    csv.field_size_limit(1 << 30)
    names = only or list(SETS)
    for name in names if scan else ():
        print(f"\n{name}", flush=True)
        scanned(SETS[name], folder, mend)
    if deepchecks:
        by_deepchecks([name for name in names if SETS[name].texts], folder, deepchecks)


if __name__ == "__main__":
    typer.run(main)
