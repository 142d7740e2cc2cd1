from typing import Any

from labelprobe.experiments.study import load_run as load_run
from labelprobe.experiments.study import load_study as load_study


def __getattr__(name: str) -> Any:
    if name not in ("predict", "load_classifier"):
        raise AttributeError(name)
    from labelprobe.experiments import predicting

    return getattr(predicting, name)
