import gc
from functools import cache
from unittest import mock

import pytest
import tiny
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import labelprobe as lp
from labelprobe.cli import app
from labelprobe.experiments.plan import plan_runs
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, longest_in
from perturbations import CASES, baseline

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of PyTorch and Transformers.


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model of the named family."""
    return cache(lambda family: tiny.save_model(family, tmp_path_factory.mktemp("models") / family))


@pytest.fixture(scope="session")
def task():
    return lp.load_task(tiny.frame())


@pytest.fixture(scope="session")
def multi_task():
    return lp.load_task(tiny.multi_label_frame())


@pytest.fixture(scope="session")
def planned(model, task):
    """Plan one run on a tiny model; `case=None` is the baseline."""

    def plan(family, case=None, data=None, **settings):
        settings.setdefault("layout", baseline(settings.get("head", "voc")) if case is None else CASES[case])
        return plan_runs(data or task, [lp.RunSpec(model=model(family), **settings)])[0]

    return plan


@pytest.fixture(scope="session")
def classifier(planned):
    """A classifier on a backbone of its own, whose adapter is no longer the identity."""

    def build(family, case=None, data=None, device="cpu", fresh=False, **settings):
        plan, sample, pretrained = planned(family, case, data, **settings)
        backbone = Backbone(
            pretrained, torch.device(device), getattr(torch, plan.spec.dtype.replace("auto", "float32"))
        )
        built = Classifier(backbone, plan.spec, plan.prompt, longest_in(sample, plan.prompt, pretrained))
        torch.manual_seed(1)
        for name, parameter in built.parameters().items():
            if "lora_B" in name and not fresh:
                torch.nn.init.normal_(parameter, std=0.05)
        return built

    return build


@pytest.fixture(scope="session")
def without_report():
    """A context that skips the figures, for tests and fixtures that are about runs."""
    return lambda: mock.patch("labelprobe.report.page.render_report", return_value="")


@pytest.fixture
def no_report(without_report):
    with without_report():
        yield


@pytest.fixture
def blank_figures(monkeypatch):
    """Build the report and its figures but render none, in tests that do not look at pictures."""
    monkeypatch.setattr("labelprobe.plots.style.Figure.file", lambda _, form: form.encode())


@pytest.fixture
def cli():
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke
