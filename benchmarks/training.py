"""Training speed beside public tools, and peak memory: python benchmarks/training.py DATA.

Repeats are interleaved, and each ratio is taken within one repeat.
"""

import resource
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median
from time import perf_counter
from typing import Annotated

import torch
import transformers
import typer
from contenders import count_tokens, examples, fastest_precision, ours, public_tools

import labelprobe as lp
from labelprobe.experiments.plan import Planned, plan_runs
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.devices import choose_device, peak_bytes
from labelprobe.models.precision import native_dtype
from perturbations import baseline

MODELS = ["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"]
HEADS = ["voc", "lab"]


def main(
    data: str,
    model: Annotated[list[str], typer.Option()] = MODELS,
    steps: int = 4,
    repeats: int = 3,
    device: str = "auto",
    dtype: str = "auto",
    head: Annotated[list[str], typer.Option()] = HEADS,
    memory: bool = True,
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, task = choose_device(device).type, lp.load_task(data)
    dtype = native_dtype(device, dict.fromkeys(model, False)) if dtype == "auto" else dtype
    print(f"{steps} steps of 16 examples, {repeats} repeats, {device}, {dtype}, {torch.get_num_threads()} threads\n")
    print("| run | measure | median | range |\n|---|---|---|---|", flush=True)
    for name in model:
        for kind in head:
            for measure, values in _race(task, name, kind, steps, repeats, device, dtype).items():
                spread = f"{min(values):.2f}-{max(values):.2f}"
                print(
                    f"| {name.rpartition('/')[2]} `{kind}` | {measure} | {median(values):.2f} | {spread} |", flush=True
                )
    if not memory:
        return
    print("\n| model | `voc` peak MiB | `lab` peak MiB | ratio |\n|---|---|---|---|")
    for name in model:
        voc, lab = (_in_new_process(task, name, kind, device, dtype) for kind in HEADS)
        print(f"| {name.rpartition('/')[2]} | {voc:.0f} | {lab:.0f} | {voc / lab:.2f} |", flush=True)


def _plan(task: lp.Task, model: str, head: str, **settings: str) -> Planned:
    spec = lp.RunSpec.checked({"model": model, "head": head, "layout": baseline(head), **settings})
    return plan_runs(task, [spec])[0]


def _race(
    task: lp.Task, model: str, head: str, steps: int, repeats: int, device: str, dtype: str
) -> dict[str, Sequence[float]]:
    planned = _plan(task, model, head, dtype=dtype)
    precision = fastest_precision(planned, min(steps, 2 if device == "cpu" else 10), device)
    others = {f"{name} ({precision})": run for name, run in public_tools(planned, steps, device, precision).items()}
    if dtype != "float32":
        others["our float32"] = partial(ours, _plan(task, model, head, dtype="float32"), steps, device)
    instructed = planned.pretrained.architecture.generates and head == "voc"
    if instructed:
        others["inst"] = partial(ours, _plan(task, model, head, instruction="list", dtype=dtype), steps, device)
    backbone = shared_backbone(planned.pretrained, device, dtype)
    flops_per_token = 4 * backbone.model.base_model.num_parameters(exclude_embeddings=True)
    unread = len(examples(planned, steps)) * instructed  # A decoder's slot is never computed.
    tokens = count_tokens(examples(planned, steps)) - unread
    ours(planned, steps, device)
    if dtype == "bfloat16":  # Kernels are compiled for each new shape, which a whole run does only at its start.
        for train in others.values():
            train()

    measures: dict[str, list[float]] = {}
    for _ in range(repeats):
        reference = _matrix_rate(backbone.device, backbone.dtype) / flops_per_token
        seconds = ours(planned, steps, device)
        found = {"tokens a second": tokens / seconds, "share of the matrix rate": tokens / seconds / reference}
        for name, train in others.items():
            found["time of `inst` over `dir`" if name == "inst" else f"times as fast as {name}"] = train() / seconds
        for name, value in found.items():
            measures.setdefault(name, []).append(value)
    return dict(measures)


def _matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best of several large matrix products, in operations a second."""
    size = 2048 if device.type == "cpu" else 8192
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(5):
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(perf_counter() - started)
    return 2 * size**3 / min(times)


def _in_new_process(task: lp.Task, model: str, head: str, device: str, dtype: str) -> float:
    # A forked child would start at its parent's peak; the fork server is still small.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_peak_mebibytes, task, model, head, device, dtype).result()


def _peak_mebibytes(task: lp.Task, model: str, head: str, device: str, dtype: str) -> float:
    ours(_plan(task, model, head, dtype=dtype), 4, device)
    if device != "cpu":
        return peak_bytes(torch.device(device)) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


if __name__ == "__main__":
    typer.run(main)
