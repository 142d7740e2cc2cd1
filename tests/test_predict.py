import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel
from pyarrow import parquet
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import labelprobe as lp
from labelprobe.experiments.predicting import predictions_file

pytestmark = pytest.mark.usefixtures("no_report")
TRAINED = {"cases": [1], "epochs": 2, "lr": 0.02}


def stored_scores(run):
    return np.stack(run.table("predictions", "test").scores)


def test_a_new_process_gives_the_scores_of_training_time(model, task, tmp_path):
    run = lp.perturb(task, model=model("llama"), head="lab", instruction="list", out=tmp_path, **TRAINED).get(case=1)
    texts = task.splits["test"].texts
    pd.DataFrame({"id": range(len(texts) + 2), "Text": [*texts, "", "=1+1"]}).to_csv(tmp_path / "new.csv", index=False)
    command = [sys.executable, "-m", "labelprobe", "predict", run.folder, tmp_path / "new.csv"]
    table = pd.read_csv(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    np.testing.assert_allclose(table.filter(like="score_")[:-2], stored_scores(run), atol=1e-5)
    assert table.prediction[:-2].tolist() == run.predictions().prediction.tolist()
    assert table.id.tolist() == list(range(len(texts) + 2))
    assert pd.isna(table.prediction.iloc[-2])
    assert table.Text.iloc[-1] == "'=1+1"


@pytest.mark.parametrize("head", ["lab", "voc"])
@pytest.mark.parametrize(("family", "auto"), [("gpt2", AutoModelForCausalLM), ("bert", AutoModelForMaskedLM)])
def test_plain_peft_gives_the_same_scores(model, task, tmp_path, family, auto, head):
    run = lp.perturb(task, model=model(family), head=head, out=tmp_path, **TRAINED).get(case=1)
    adapted = PeftModel.from_pretrained(auto.from_pretrained(model(family)), run.weights).eval()
    encoded = lp.load_classifier(run).encode(task.splits["test"].texts)[0]

    def scores():
        output, ((read,),) = adapted(torch.tensor([encoded.ids]), output_hidden_states=True), encoded.reads
        if head == "voc":
            return output.logits[0, read, [token for (token,) in run.record.prompt.targets]].detach()
        return torch.nn.functional.linear(
            output.hidden_states[-1][0, read], **load_file(run.weights / "head.safetensors")
        ).detach()

    np.testing.assert_allclose(scores(), stored_scores(run)[0], atol=1e-4)
    with adapted.disable_adapter():
        assert not np.allclose(scores(), stored_scores(run)[0], atol=1e-2)


@pytest.mark.parametrize(
    ("family", "multi_label", "settings"),
    [
        ("llama", False, {"head": "answer", "chat_template": True}),
        ("gpt2", False, {"loss": "full-vocab", "instruction": "few-shot"}),
        ("bert", False, {"head": "lab", "pooling": "mean"}),
        ("bert", True, {"head": "voc"}),
        ("gpt2", True, {"head": "lab"}),
    ],
)
def test_every_kind_of_run_predicts_as_it_was_scored(model, task, multi_task, tmp_path, family, multi_label, settings):
    data = multi_task if multi_label else task
    run = lp.perturb(data, model=model(family), out=tmp_path, **TRAINED, **settings).get(case=1)
    table, expected = lp.predict(run, data.splits["test"].texts), stored_scores(run)
    expected = expected[:, 1::2] - expected[:, ::2] if multi_label else expected
    np.testing.assert_allclose(table.filter(like="score_"), expected, atol=1e-4)
    assert table.prediction.tolist() == run.predictions().prediction.tolist()


def test_a_moved_model_is_accepted_and_another_refused(model, task, tmp_path):
    source = shutil.copytree(model("gpt2"), tmp_path / "first")
    run = lp.perturb(task, model=source, cases=[], epochs=1, out=tmp_path / "out").get()
    expected = lp.predict(run, ["Fry the onions"])
    moved = source.rename(tmp_path / "second")
    with pytest.raises(lp.InputError, match="model="):
        lp.predict(run, ["Fry the onions"])
    assert lp.predict(run.folder, ["Fry the onions"], model=str(moved)).equals(expected)
    with pytest.raises(lp.InputError, match="not those of the model"):
        lp.predict(run, ["Fry the onions"], model=model("llama"))


def test_json_lines_and_parquet_hold_each_cell_as_it_was(model, multi_task, tmp_path):
    run = lp.perturb(multi_task, model=model("gpt2"), cases=[], epochs=1, out=tmp_path / "out").get()
    rows = [
        {"id": 2**60 + 1, "text": "@united café", "more": {"tags": ["=a"]}, "any": 1},
        {"id": None, "text": "", "more": None, "any": "x"},
    ]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = lp.predict(run, tmp_path / "new.jsonl")
    lines = list(map(json.loads, predictions_file(table, ".JSONL").splitlines()))
    assert [{name: line[name] for name in rows[0]} for line in lines] == rows
    assert [(line["prediction"], line["probability"]) for line in lines] == [
        (table.prediction[0], table.probability[0]),
        (None, None),
    ]
    assert json.loads(predictions_file(table, ".json")) == lines
    columns = parquet.read_table(io.BytesIO(predictions_file(table, ".parquet")))
    assert columns.to_pylist() == [line | {"any": str(line["any"])} for line in lines]
    assert b"'@united" in predictions_file(table)


def test_a_column_name_that_occurs_twice_loses_no_cell():
    table = pd.DataFrame([["a", "b", "yes"]], columns=["x", "x", "prediction"])
    assert json.loads(predictions_file(table, ".jsonl")) == {"x": "a", "x_": "b", "prediction": "yes"}
