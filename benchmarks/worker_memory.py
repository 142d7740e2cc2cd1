"""Training steps on a Dask worker, with its allocator as Dask sets it and as a fit does.

python benchmarks/worker_memory.py data/aec_tc --model google-bert/bert-base-chinese
"""

from contextlib import nullcontext

import transformers
import typer
from contenders import ours
from distributed import Client

import labelprobe as lp
from labelprobe.experiments.cluster import reusing_memory
from labelprobe.experiments.plan import plan_runs
from perturbations import baseline


def main(data: str, model: str = "distilbert/distilbert-base-uncased", steps: int = 4, repeats: int = 3) -> None:
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit=0) as client:
        for dask, own in client.submit(_race, data, model, steps, repeats).result():
            print(f"as Dask sets it: {dask:.1f} s; reusing memory: {own:.1f} s; {dask / own:.2f} times as fast")


def _race(data: str, model: str, steps: int, repeats: int) -> list[tuple[float, float]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    spec = lp.RunSpec(model=model, head="lab", layout=baseline("lab"), dtype="float32")
    planned = plan_runs(lp.load_task(data), [spec])[0]

    def seconds(reusing: bool) -> float:
        with reusing_memory() if reusing else nullcontext():
            return ours(planned, steps, "cpu")

    ours(planned, 1, "cpu")
    return [(seconds(False), seconds(True)) for _ in range(repeats)]


if __name__ == "__main__":
    typer.run(main)
