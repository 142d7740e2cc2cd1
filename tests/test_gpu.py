"""Whole runs on a GPU, against the CPU. test_forward.py has the single passes."""

import numpy as np
import pytest
import torch

import labelprobe as lp
from labelprobe.models import precision

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize(("family", "head"), [("gpt2", "voc"), ("bert", "lab"), ("llama", "answer"), ("t5", "voc")])
def test_a_run_from_the_gpu_predicts_on_the_cpu_what_it_stored(model, task, tmp_path, no_report, family, head):
    name = model(family)
    drawn = torch.cuda.get_rng_state()
    study = lp.perturb(task, model=name, head=head, cases=[1], dtype="float32", device="cuda", out=tmp_path)
    assert not study.failures and torch.equal(drawn, torch.cuda.get_rng_state())
    run, texts = study.get(case=1), task.splits["test"].texts
    assert (run.record.fitting.device, run.record.fitting.path) == ("cuda", "plain" if family == "t5" else "fast")
    there, here = (lp.predict(run, texts, device=device).select_dtypes("number") for device in ("cuda", "cpu"))
    assert here.size and np.allclose(there, here, atol=1e-3)


@pytest.mark.parametrize(("most", "expected"), [(10, "bfloat16"), (1e-6, "float32")])
def test_auto_checks_the_rounding(model, monkeypatch, most, expected):
    monkeypatch.setattr(precision, "MOST_ROUNDING", most)
    assert precision.native_dtype("cuda", {model("gpt2"): False}) == expected
