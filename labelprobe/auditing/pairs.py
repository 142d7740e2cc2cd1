"""Chosen and rejected replies, as a RewardTrainer or a DPOTrainer gets them. A pair has no labels to judge."""

from collections.abc import Sequence

from labelprobe.auditing.batches import Batch
from labelprobe.auditing.result import Finding

UNCHECKED = (
    "markers that tell the chosen reply from the rejected one, such as its length",
    "the loss, the model's masks and the padding",
    "the prompts at inference",
)


def pair_findings(batches: Sequence[Batch], max_length: int | None) -> list[Finding]:
    """The pairs that are alike, and always that the rest is inconclusive."""
    pairs = [pair for batch in batches for pair in _pairs(batch)]
    alike = {row: len(chosen) for row, chosen, rejected in pairs if chosen == rejected}
    findings = [
        Finding(
            "inconclusive",
            f"The rows are chosen and rejected replies, and only whether the two differ was checked: they do in "
            f"{len(pairs) - len(alike):,} of {len(pairs):,} pairs.",
            "To look for a marker of the chosen reply, run lp.scan(trainer.train_dataset).",
        )
    ]
    if alike:
        cut = sum(length >= max_length for length in alike.values()) if max_length else 0
        causes = {
            f"Raise max_length, or shorten the prompts: {cut:,} are cut at {max_length} before they differ.": cut,
            f"Drop the {len(alike) - cut:,} that have the same reply twice.": len(alike) - cut,
        }
        message = (
            f"In {len(alike):,} of {len(pairs):,} pairs the chosen and the rejected reply reach the model as the same "
            "tokens, so they teach nothing."
        )
        mend = " ".join(cause for cause, count in causes.items() if count)
        findings.append(Finding("no-target", message, mend, tuple(sorted(alike))))
    return findings


def _pairs(batch: Batch) -> list[tuple[int, list[int], list[int]]]:
    """Each row with its two sides, without their padding. The chosen sides are the first half of the batch."""
    ids, mask = batch.values["input_ids"], batch.values.get("attention_mask")
    lines = [(line if mask is None else line[mask[at] != 0]).tolist() for at, line in enumerate(ids)]
    return list(zip(batch.rows, lines[: len(batch.rows)], lines[len(batch.rows) :], strict=True))
