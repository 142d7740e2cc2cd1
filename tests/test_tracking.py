"""What a study tells of itself: its cost beforehand, its course in TensorBoard, and its report once."""

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import labelprobe as lp
from labelprobe.experiments import estimate, job


def test_tensorboard_gets_each_step_and_the_labels_use_and_changes_no_weight(task, model, tmp_path, no_report):
    design = {"model": model("gpt2"), "cases": [8], "epochs": 2, "batch_size": 6}
    plain = lp.perturb(task, out=tmp_path / "plain", **design).get(case=8)
    logged = lp.perturb(task, out=tmp_path / "logged", report_to="tensorboard", **design).get(case=8)
    assert logged.checkpoint_files("last") == plain.checkpoint_files("last")
    events = EventAccumulator(str(next(tmp_path.glob("logged/tensorboard/*case-8*")))).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in events.Scalars("labelprobe/absent")] == [0, *logged.curves.step]
    last = logged.record.measures["validation"]
    for name, value in {"absent": last.macro_f1, "present": last.training_layout_f1}.items():
        assert events.Scalars(f"labelprobe/{name}")[-1].value == pytest.approx(value)


def test_an_unknown_logger_is_refused_before_anything_trains(task, tmp_path):
    with pytest.raises(lp.InputError, match='no logger "wandb"'):
        lp.perturb(task, report_to="wandb", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "loader"),
    [
        ("gpt2", AutoModelForCausalLM),
        ("llama", AutoModelForCausalLM),
        ("bert", AutoModelForMaskedLM),
        ("t5", AutoModelForSeq2SeqLM),
        ("bart", AutoModelForSeq2SeqLM),
    ],
)
def test_a_config_tells_how_many_weights_a_model_has(planned, model, family, loader):
    weights = loader.from_pretrained(model(family)).named_parameters()
    counted = sum(values.numel() for name, values in weights if "position" not in name and "wpe" not in name)
    assert estimate._Shape.of(planned(family)).weights == pytest.approx(counted, rel=0.1)


def test_the_sample_that_is_offered_fits_ten_minutes(model, monkeypatch):
    def preview(**sample):
        return lp.perturb(model=model("gpt2"), cases=[8], dry_run=True, **sample)

    monkeypatch.setattr(estimate, "_matrix_rate", lambda *_: 1e7)
    whole = preview()
    sample = preview(**whole.estimate.sample).estimate
    assert sample.seconds <= estimate.TEN_MINUTES < whole.estimate.seconds
    assert sample.sample is None
    assert f"train_per_class={whole.estimate.sample['train_per_class']}" in whole.cost


def test_too_few_seeds_are_named_before_training(task, model, cli):
    assert "seeds" in cli("perturb", "--model", model("gpt2"), "--seeds", "1-3", "--dry-run").stderr


def test_the_report_is_written_again_only_if_something_has_changed(task, model, tmp_path, no_report):
    def written(**design):
        lp.perturb(task, model=model("gpt2"), epochs=1, out=tmp_path, **design)
        return (tmp_path / "report.html").stat().st_mtime_ns

    first = written(cases=[])
    assert written(cases=[]) == first
    (tmp_path / "results.csv").unlink()
    assert written(cases=[]) > first
    assert (tmp_path / "results.csv").exists()
    written(cases=[0])
    assert "case-0" in (tmp_path / "results.csv").read_text()


def test_fits_in_one_batch_end_with_the_weights_that_they_get_alone(task, model, tmp_path, no_report, monkeypatch):
    design = {"model": model("llama"), "cases": [0, 1, 8], "epochs": 2, "lora_dropout": 0, "probe_rows": 3}
    alone, sizes, train = lp.perturb(task, out=tmp_path / "alone", **design), [], job.train_together
    monkeypatch.setattr(job, "train_together", lambda model, fits: sizes.append(len(fits)) or train(model, fits))
    together = lp.perturb(task, out=tmp_path / "together", together=3, **design)
    assert sizes == [3]
    for one, other in zip(alone.runs, together.runs, strict=True):
        weights = (load_file(run.weights / "adapter_model.safetensors") for run in (one, other))
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
        assert one.curves.step.tolist() == other.curves.step.tolist()
