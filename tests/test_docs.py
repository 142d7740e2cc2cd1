"""The manual's examples and the notebook run, at a reduced size."""

import re
import tomllib
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import labelprobe as lp
from labelprobe.analysis.results import COLUMNS
from perturbations import Wording

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
SMALL = {"epochs": 1, "train_per_class": 2, "eval_rows": 5}


def blocks(language):
    return [code for page in PAGES.values() for code in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)]


@pytest.mark.pretrained
def test_python_examples(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    lp.perturb(cases=[8], out="out/demo", **SMALL)
    examples = [code for code in blocks("python") if "your " not in code]
    assert len(examples) >= 4
    for code in examples:
        exec(code, {})


def test_the_wording_example_is_valid():
    (example,) = blocks("toml")
    assert Wording.builtin("en").updated(tomllib.loads(example)).classes["sport"]["code"] == "S"


def test_every_column_and_export_is_documented():
    manual = PAGES["output.md"] + PAGES["reference.md"]
    assert [name for name in (*COLUMNS, *lp.__all__) if not re.search(rf"[`.]{name}\b", manual)] == []


def test_the_notebook(model, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/01-appended-label.ipynb", 4)
    notebook.cells[1].source += f"\nSETTINGS = {SMALL | {'model': model('gpt2')}!r}"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    figures = [out for cell in notebook.cells for out in cell.get("outputs", []) if "image/png" in out.get("data", {})]
    assert len(figures) == 4
