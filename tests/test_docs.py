"""The manual's examples and the notebooks run, at a reduced size."""

import re
import runpy
import shutil
import tomllib
from pathlib import Path

import nbformat
import pytest
import tiny
from nbclient import NotebookClient

import labelprobe as lp
from labelprobe.store.results import COLUMNS
from perturbations import Wording

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SMALL = {"epochs": 1, "train_per_class": 4, "eval_rows": 5}


def blocks(language, name=None):
    pages = [page for path, page in PAGES.items() if name in (None, path.name)]
    return [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)]


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_python_examples(tmp_path, monkeypatch, no_report, dtype):
    monkeypatch.chdir(tmp_path)
    lp.perturb(cases=[8], out="out/demo", dtype=dtype, **SMALL)
    examples = [code for code in blocks("python") if "SLURMCluster" not in code and "reviews.csv" not in code]
    assert len(examples) >= 7
    for code in examples:
        exec(code, {})


def test_the_wording_and_study_examples(model):
    wording, study = blocks("toml", "studies.md")
    assert Wording.builtin("en").updated(tomllib.loads(wording)).classes["sport"]["code"] == "S"
    preview = lp.run(tomllib.loads(study), model=model("gpt2"), dry_run=True)
    assert set(preview.verdicts.layout) == {"excl", "case-0", "case-8", "quoted"}


def test_every_column_and_export_is_documented():
    manual, names = "".join(PAGES.values()), (*COLUMNS, *lp.__all__, *lp.probes.__all__)
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("name", ["Proof", "Repair", "Conditions"])
def test_a_result_has_the_members_that_the_reference_lists(name):
    rows = [line.split("|") for line in PAGES[ROOT / "docs/reference.md"].splitlines() if line.startswith("| `")]
    (members,) = [re.findall(r"`(\w+)", row[2]) for row in rows if f"`{name}`" in row[1]]
    kind = getattr(lp, name)
    assert members and [member for member in members if member not in (*dir(kind), *kind.__annotations__)] == []


def test_links_lead_somewhere():
    for path, page in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page):
            place = (path.parent / (target or path.name)).resolve()
            headings = re.findall(r"^#+ (.*)", PAGES.get(place, ""), re.MULTILINE)
            assert place.exists() and anchor in [
                "",
                *(re.sub(r"\W+", "-", h.lower().replace("'", "")).strip("-") for h in headings),
            ], (
                path.name,
                target,
                anchor,
            )


def test_stored_figures_can_be_drawn_again(tmp_path):
    copy = shutil.copytree(ROOT / "docs/results", tmp_path / "results", ignore=shutil.ignore_patterns("*.png"))
    runpy.run_path(str(copy / "redraw.py"), run_name="__main__")
    drawn, stored = ({path.relative_to(top) for path in top.glob("*/*.png")} for top in (copy, ROOT / "docs/results"))
    assert drawn == stored != set()


def stand_ins(folder, model):
    """The code that gives a notebook of findings small data and models in place of the public ones."""
    rows, pairs = tiny.frame(), tiny.pair_frame().rename(columns={"note": "explanation"})
    sets = {"snips": rows, "snips-explained": rows.assign(explanation="it is " + rows.label), "esnli": pairs}
    for name, table in sets.items():
        (folder / name).mkdir(parents=True)
        for split, part in table.groupby("split"):
            part.drop(columns="split").to_csv(folder / name / f"{split}.csv", index=False)
    return (
        f"\nDATA, LARGER, ENCODER_DECODER = Path({str(folder)!r}), {model('llama')!r}, {model('t5')!r}"
        "\nSEEDS, SHOTS, MORE_MATRICES = [42], 3, None\nSETTINGS |= {'train_per_class': 5, 'probe_rows': 2}"
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path, model, tmp_path):
    def figures():
        return sum("image/png" in str(output) for cell in notebook.cells for output in cell.get("outputs", []))

    notebook = nbformat.read(path, 4)
    stored = figures()
    notebook.cells[1].source += f"\nMODEL, ENCODER, SEEDS = {model('gpt2')!r}, {model('bert')!r}, [1, 2]"
    notebook.cells[1].source += f"\nSETTINGS |= {SMALL!r}"
    if not path.name.startswith("01"):  # Reports would take most of the time, and no notebook reads one.
        notebook.cells[1].source += "\nimport labelprobe.report.page as page; page.render_report = lambda *_, **__: ''"
    if "../data" in notebook.cells[1].source:
        notebook.cells[1].source += stand_ins(tmp_path / "data", model)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert figures() == stored > 0
