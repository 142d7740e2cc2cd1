"""Greedy generation beside Transformers' `generate`: python benchmarks/generation.py DATA.

Both continue the same texts with the pretrained model, and stop at the end of a sentence. `generate` gets batches
sorted by length. Repeats are interleaved, and each ratio is taken within one repeat.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from time import perf_counter, process_time
from typing import Annotated

import torch
import transformers
import typer

import labelprobe as lp
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.vocabulary import Ids
from labelprobe.experiments.plan import plan_runs
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.generation import generate
from perturbations import Layout

MODELS = ["HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"]
LAYOUT = Layout("asked", "{text}\nThis is so because {slot}")


def main(
    data: str,
    model: Annotated[list[str], typer.Option()] = MODELS,
    batch_size: Annotated[list[int], typer.Option(help="For `generate`.")] = [16, 64],  # noqa: B006
    rows: int = 64,
    new_tokens: int = 24,
    repeats: int = 1,
    instruction: str = "none",
    device: str = "auto",
    dtype: str = "float32",
    processor_time: bool = False,
) -> None:
    transformers.logging.set_verbosity_error()
    clock, task = process_time if processor_time else perf_counter, lp.load_task(data)
    print(f"{rows} texts, up to {new_tokens} new tokens, {dtype}, {torch.get_num_threads()} threads\n")
    print("| model | tokens written | our seconds | `generate` in batches of | times as fast | rows alike |")
    print("|---|---|---|---|---|---|")
    for name in model:
        settings = {"model": name, "layout": LAYOUT, "method": "frozen", "instruction": instruction, "dtype": dtype}
        plan, sample, pretrained = plan_runs(task, [lp.RunSpec.checked(settings | {"eval_rows": rows})])[0]
        longest = longest_in(sample, plan.prompt, pretrained) + new_tokens
        classifier = Classifier(shared_backbone(pretrained, device, dtype), plan.spec, plan.prompt, longest)
        inputs = [plan.prompt.question(e) for e in classifier.encode(sample.splits["test"].examples)]
        ends = [classifier.tokenizer.eos_token_id, pretrained.vocabulary.start("a.")[-1]]

        def timed(write: Callable[..., list[Ids]]) -> tuple[list[Ids], float]:
            started = clock()
            return write(classifier, inputs, new_tokens, ends), clock() - started  # noqa: B023

        generate(classifier, inputs[:2], 2, ends)  # The weights are read from the disk on their first use.
        ours, ratios, alike = [], {size: [] for size in batch_size}, {}
        for _ in range(repeats):
            written, seconds = timed(generate)
            ours.append(seconds)
            for size in batch_size:
                expected, theirs = timed(partial(transformers_generate, size=size))
                ratios[size].append(theirs / seconds)
                alike[size] = sum(one == other for one, other in zip(written, expected, strict=True))
        for size in batch_size:
            cells = name.rpartition("/")[2], sum(map(len, written)), f"{median(ours):.1f}", size
            print("|", " | ".join(map(str, cells)), f"| {median(ratios[size]):.2f} | {alike[size]} of {len(inputs)} |")


def transformers_generate(
    classifier: Classifier, inputs: Sequence[Encoded], new_tokens: int, ends: list[int], size: int
) -> list[Ids]:
    model, device, written = classifier.backbone.model, classifier.backbone.device, {}
    start = inputs[0].ids[inputs[0].target :] if inputs[0].target else ()
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=ends, pad_token_id=ends[0], decoder_start_token_id=(*start, None)[0]
    )
    order = sorted(range(len(inputs)), key=lambda at: len(inputs[at].ids))
    for group in (order[at : at + size] for at in range(0, len(order), size)):
        prompts = [torch.tensor(inputs[at].ids[: inputs[at].target or None], device=device) for at in group]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="right" if start else "left")
        batch = {"input_ids": pad(prompts), "attention_mask": pad([torch.ones_like(ids) for ids in prompts])}
        batch |= {"decoder_input_ids": torch.tensor([start] * len(group), device=device)} if start else {}
        new = model.generate(**batch)[:, len(start) or batch["input_ids"].shape[1] :].tolist()
        for at, ids in zip(group, new, strict=True):
            written[at] = tuple(ids[: next((place + 1 for place, token in enumerate(ids) if token in ends), None)])
    return [written[at] for at in range(len(inputs))]


if __name__ == "__main__":
    typer.run(main)
