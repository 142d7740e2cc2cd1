"""A stored run as a working classifier."""

from collections.abc import Sequence

from labelprobe.data.task import Example
from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.models.backbone import Backbone, choose_device, choose_dtype
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import longest_input
from labelprobe.store.run import Run
from perturbations import InputError


def open_model(run: Run, model: str | None, trust_remote_code: bool) -> Pretrained:
    """A stored run is data, so it cannot itself allow a model's code to run."""
    return open_pretrained(model or run.record.model.location, trust_remote_code, run.record.model.revision)


def restore(
    run: Run,
    model: str | None,
    device_name: str,
    trust_remote_code: bool,
    texts: Sequence[Example] = (),
    dtype: str = "",
) -> Classifier:
    """The run's scored checkpoint on a backbone of its own, with the fast path checked for `texts`."""
    record = run.record
    if record.fitting is None:
        raise InputError(f"Run {run.key} was trained elsewhere, and its weights are not stored. Use examine again.")
    pretrained, device = open_model(run, model, trust_remote_code), choose_device(device_name)
    backbone = Backbone(pretrained, device, choose_dtype(dtype or record.fitting.dtype, device))
    lengths = [len(ids) for ids in record.prompt.tokenize(pretrained.vocabulary, texts, training=False)]
    longest = longest_input(record.prompt, lengths) if lengths else 0
    classifier = Classifier(backbone, record.spec, record.prompt, longest)
    classifier.load_files(run.checkpoint_files(record.spec.checkpoint))
    return classifier
