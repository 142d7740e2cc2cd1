"""Training on a GPU: recorded steps against plain ones, and whole runs against the CPU."""

import numpy as np
import pytest
import tiny
import torch

import labelprobe as lp
from labelprobe.models import recording, whole_line
from labelprobe.running import precision
from labelprobe.training.loop import Fit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

STEPS = 10


@pytest.fixture
def train(classifier, task, monkeypatch):
    """Ten steps with dropout, in lines of several lengths. Gives the weights' change, and the shapes recorded."""
    monkeypatch.setattr(whole_line, "LENGTH_STEP", 16)

    def train(family, recorded=True, prepare=None, **settings):
        built = classifier(family, 1, device="cuda", batch_size=5, instruction="question", **settings)
        if prepare:
            prepare(built)
        fit, before = Fit(built, task), built.copy_weights()
        with fit.training():
            if not recorded:
                fit.recordings = None
            for _ in range(STEPS):
                fit.step()
            shapes = len(fit.recordings.by_shape) if fit.recordings else 0
        assert fit.recordings is None
        change = torch.cat([(now - before[name]).flatten() for name, now in built.copy_weights().items()])
        return (torch.tensor(fit.state.tally.losses), torch.tensor(fit.state.tally.gradient_norms), change), shapes

    return train


def assert_same(found, expected, tolerance=1e-3):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {"head": head}) for family in tiny.CORE for head in ("voc", "lab")],
        *[("llama", {"method": method}) for method in ("dora", "ia3", "head")],
        ("qwen2", {"head": "answer"}),
        ("bert", {"loss": "full-vocab"}),
        ("bert", {"head": "lab", "pooling": "mean"}),
        ("gpt2", {"micro_batch_tokens": 80}),
    ],
)
def test_recorded_steps_are_the_plain_ones(train, family, settings):
    (found, shapes), (expected, _) = train(family, **settings), train(family, recorded=False, **settings)
    assert 0 < shapes < STEPS
    assert_same(found, expected)


@pytest.mark.parametrize("family", ["qwen2", "bert"])
def test_recorded_steps_are_the_plain_ones_in_bfloat16(train, family):
    (found, shapes), (expected, _) = (train(family, recorded, dtype="bfloat16") for recorded in (True, False))
    assert shapes
    assert_same(found, expected, 0.05)


@pytest.mark.parametrize("scale", [lambda ids: 1 + ids.sum().item() % 3, lambda _: 1 + float(torch.rand(()))])
def test_a_model_that_decides_on_the_cpu_is_not_recorded(train, scale):
    def prepare(built):
        built.backbone.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: out * scale(ids[0]))

    (found, shapes), (expected, _) = (train("gpt2", recorded, prepare) for recorded in (True, False))
    assert shapes == 0
    assert_same(found, expected)


def test_a_recording_that_differs_from_the_plain_pass_is_not_used(train):
    def prepare(built):
        embeddings = built.backbone.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, __, out: out * (1 + torch.cuda.is_current_stream_capturing()))

    (found, shapes), (expected, _) = (train("gpt2", recorded, prepare) for recorded in (True, False))
    assert shapes == 0
    assert_same(found, expected)


def test_recordings_give_way_before_a_batch_is_split(train, monkeypatch):
    expected, _ = train("bert", recorded=False)
    monkeypatch.setattr(recording._Recording, "backward", lambda *_: torch.empty(2**50, device="cuda"))
    found, shapes = train("bert")
    assert shapes == 0
    assert_same(found, expected)


def test_a_backward_pass_after_another_forward_pass_is_refused(classifier, task):
    fit = Fit(classifier("gpt2", device="cuda"), task)
    with fit.training(), fit.classifier.packed(fit.recordings):
        first, _ = (fit.classifier.loss(*fit.batches[0]) for _ in range(2))
        with pytest.raises(RuntimeError, match="overwritten"):
            first.backward()


@pytest.mark.parametrize(("family", "head"), [("gpt2", "voc"), ("bert", "lab"), ("llama", "answer")])
def test_a_run_from_the_gpu_predicts_on_the_cpu_what_it_stored(model, task, tmp_path, no_report, family, head):
    name = model(family)
    drawn = torch.cuda.get_rng_state()
    study = lp.perturb(task, model=name, head=head, cases=[1], dtype="float32", device="cuda", out=tmp_path)
    assert not study.failures and torch.equal(drawn, torch.cuda.get_rng_state())
    run, texts = study.get(case=1), task.splits["test"].texts
    assert (run.record.fitting.device, run.record.fitting.path) == ("cuda", "fast")
    there, here = (lp.predict(run, texts, device=device).select_dtypes("number") for device in ("cuda", "cpu"))
    assert here.size and np.allclose(there, here, atol=1e-3)


@pytest.mark.parametrize(
    ("most", "width", "expected"), [(10, 1024, "bfloat16"), (1e-6, 1024, "float32"), (1e-6, 16, "bfloat16")]
)
def test_auto_checks_the_rounding_of_a_model_that_is_small_enough(model, monkeypatch, most, width, expected):
    monkeypatch.setattr(precision, "MOST_ROUNDING", most)
    monkeypatch.setattr(precision, "MOST_CHECKED_WIDTH", width)
    assert precision.native_dtype("cuda", {model("gpt2"): False}) == expected
