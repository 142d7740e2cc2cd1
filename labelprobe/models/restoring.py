"""A stored run as a working classifier."""

from collections.abc import Sequence

from labelprobe.encoding.checkpoint import open_checkpoint
from labelprobe.models.backbone import Backbone, choose_device, choose_dtype
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import longest_input
from labelprobe.models.weights import from_files, set_weights
from labelprobe.store.run import Run


def restore(
    run: Run, model: str | None, device_name: str, trust_remote_code: bool, texts: Sequence[str] = ()
) -> Classifier:
    """The run's scored checkpoint on a backbone of its own, with the fast path checked for `texts`.

    A stored run is data, so it cannot itself allow a model's code to run.
    """
    record = run.record
    checkpoint = open_checkpoint(model or record.model.location, trust_remote_code, record.model.revision)
    device = choose_device(device_name)
    backbone = Backbone(checkpoint, device, choose_dtype(record.fitting.dtype, device))
    lengths = [len(ids) for ids in record.prompt.tokenize(checkpoint.vocabulary, texts, training=False)]
    longest = longest_input(record.prompt, lengths) if lengths else 0
    classifier = Classifier(backbone, record.spec, record.prompt, longest)
    set_weights(classifier, from_files(run.checkpoint_files(record.spec.checkpoint)))
    return classifier
