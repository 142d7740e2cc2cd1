import json
import re
import tomllib
from pathlib import Path
from random import Random

import pandas as pd
import pytest
import tiny

import labelprobe as lp

TOML_FILES = sorted((Path(__file__).parents[1] / "examples").glob("*/*.toml"))
EXAMPLES = [path for path in TOML_FILES if "[[data]]" in path.read_text()]  # The others are wording.
SMALL = {"epochs": 1, "probe_rows": 2}


@pytest.fixture
def run(model, task, tmp_path, blank_figures):
    def carry_out(**keys):
        study = {"models": [model("gpt2")], "strategies": ["voc-dir-excl"], "settings": SMALL, **keys}
        return lp.run({**study, "data": [{"name": "tiny"}]}, data={"tiny": task}, out=tmp_path, progress=False)

    return carry_out


@pytest.mark.parametrize(("tuning", "trial_seeds"), [("all-seeds", 2), ("first-seed", 1)])
def test_a_grid_is_chosen_on_validation_alone(run, tmp_path, tuning, trial_seeds):
    study = run(grid={"lr": [1e-5, 3e-2], "batch_size": [4, 8]}, seeds=[1, 2], tuning=tuning)
    points = study.tuning
    assert (len(points), set(points.seeds)) == (4, {trial_seeds})
    winner = points.loc[points.validation_macro_f1.idxmax()]
    assert points.chosen.sum() == 1 and winner.chosen
    assert {(r.spec.lr, r.spec.batch_size) for r in study.runs} == {(winner.lr, winner.batch_size)}
    assert sorted(r.spec.seed for r in study.runs) == [1, 2]
    trials = [run for run in map(lp.load_run, tmp_path.glob("runs/*")) if run.record.is_trial]
    assert {(*trial.record.measures, trial.record.measures["validation"].probed_rows) for trial in trials} == {
        ("validation", 0)
    }
    assert len(pd.read_csv(tmp_path / "results.csv")) == 4 and (tmp_path / "tables/tuning.tex").exists()


def test_data_scales_are_nested_and_drawn(run):
    study = run(vary={"train_per_class": [1, 3, "all"]})
    small, middle, whole = (set(r.task.splits["train"].texts) for r in study.runs)
    assert small < middle < whole and (len(small), len(middle)) == (3, 9)
    for figure in map(study.plot, ("scale", "convergence")):
        figure.draw_without_rendering()
        assert figure.axes
    assert len(study.tables["efficiency"]) == 3


def test_a_file_brings_its_data_layouts_and_published_scores(cli, model, tmp_path, blank_figures):
    tiny.frame().to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "paper.csv").write_text(
        "data,model,strategy,layout,instruction,split,metric,value,sd\nrows,BERT,voc-dir-excl,excl,none,test,macro_f1,92.4,0.3"
    )
    (tmp_path / "study.toml").write_text(f"""
        strategies = ["voc-dir-incl"]
        published = "paper.csv"
        seeds = [1, 2]
        [[data]]
        source = "rows.csv"
        models = ["{model("bert")}"]
        wording = {{ cue = "Topic:" }}
        settings = {{ epochs = 1 }}
        [[layouts]]
        name = "quoted"
        train = '{{text}} {{cue}} "{{label}}"'
    """)
    rows = json.loads(cli("run", tmp_path / "study.toml", "--out", tmp_path / "out", "--json").stdout)
    assert {(row["layout"], row["epochs"], row["checkpoint"]) for row in rows} == {
        (layout, 1, "best") for layout in ("excl", "quoted")
    }
    assert all("Topic:" in row["wording"] for row in rows)
    assert "92.4 ± 0.3" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    (summed,) = map(pd.read_csv, tmp_path.glob("out/figures/*-confusion.csv"))
    assert set(summed.groupby("layout").texts.sum()) == {2 * 9}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed = 1", "no key seed. Use seeds"),
        ("epochs = 2", "no key epochs. A setting goes under [settings]"),
        ("[settings]\nepochs = 0", "settings: epochs = 0"),
        ("[settings]\nseeds = [1]", "settings.seeds belongs at the top"),
        ("[settings]\ntrust_remote_code = true", "cannot allow code"),
        ("[grid]\nlr = []", "grid.lr"),
        ("[grid]\npooling = ['mean']", "grid.pooling cannot be tuned"),
        ("[settings]\nlr = 0.1\n[grid]\nlr = [0.2]", "grid.lr is also set"),
        ("[[data]]\nsorce = 'a'", "no key data[1].sorce"),
        ("[[layouts]]\nname = 'a'\ntrain = '{label}'", "layouts[1]: The template"),
        ("cases = [9]", "cases: There is no Case 9"),
        ("", "It is empty"),
        ("[[data]]\nname = 'AG_News'", "AG_News: It has no source"),
        ("seeds = [1", "not valid TOML"),
    ],
)
def test_errors_name_the_key(cli, tmp_path, content, message):
    (tmp_path / "study.toml").write_text(content)
    assert message in cli("run", tmp_path / "study.toml", status=2).stderr


def stand_in(entry, folder):
    """A few rows with the entry's classes, as its real source names them."""
    wording = entry.get("wording")
    forms = tomllib.loads((folder / wording).read_text()).get("classes", {}) if wording else {}
    names = entry.get("class_names") or list(forms) or ["a", "b"]
    names = list(names.values()) if isinstance(names, dict) else names
    labels = [[name] for name in names] + [names] if "label_separator" in entry else names
    text = "第{}段文本" if re.search("[\u3400-\u9fff]", "".join(names)) else "Text number {}."
    labels *= max(6, 24 // len(labels))  # Enough for demonstrations.
    numbers = Random(0).sample(range(1000), len(labels))  # In order, their last digit would tell the class.
    rows = pd.DataFrame({"text": map(text.format, numbers), "explanation": "it is so", "label": labels})
    return lp.load_task(rows)


@pytest.mark.pretrained
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_passes_a_dry_run(path):
    keys = tomllib.loads(path.read_text())
    data = {entry.get("name") or Path(entry["source"]).stem: stand_in(entry, path.parent) for entry in keys["data"]}
    model = "google/flan-t5-small" if "label_in" in path.read_text() else "distilbert/distilgpt2"
    preview = lp.run(path, model=model, data=data, dry_run=True)
    assert 0 < preview.fits <= preview.runs
    assert set(preview.verdicts.query("layout == 'excl'").verdict) == {"safe"}
