"""Complete a task's splits, and check them against each other."""

from itertools import combinations

from labelprobe.data.sampling import hold_out
from labelprobe.data.task import SPLITS, Split, Task
from perturbations import InputError
from perturbations.errors import listing

HELD_OUT_SHARE = 0.1


def complete_splits(splits: dict[str, Split], unlabelled_test: bool) -> tuple[dict[str, Split], list[str]]:
    """Take what is missing out of train. A test split that was given without labels is not replaced."""
    splits, notices = dict(splits), []
    wanted = HELD_OUT_SHARE * len(splits["train"])
    if unlabelled_test:
        notices.append("The test split has no labels, so results are reported on validation.")
    for name in ("test", "validation"):
        if name not in splits and not (name == "test" and unlabelled_test):
            splits["train"], splits[name] = hold_out(splits["train"], wanted / len(splits["train"]))
            if not len(splits[name]):
                raise InputError(
                    f"There are too few texts to make a {name} split. Each class needs at least three different ones."
                )
            notices.append(f"There is no {name} split, so {len(splits[name]):,} rows of train are set aside for it.")
    return {name: splits[name] for name in SPLITS if name in splits}, notices


def check_splits(task: Task) -> list[str]:
    """Refuse classes that training never sees, and report what else would bias a score."""
    counts, notices = task.counts(), []
    for name in task.held_out:
        if len(unseen := counts.index[(counts[name] > 0) & (counts["train"] == 0)]):
            raise InputError(
                f"The {name} split has classes that train lacks: {listing(unseen)}. "
                "Check their spelling, add training rows, or remove them."
            )
        if len(absent := counts.index[counts[name] == 0]):
            notices.append(f"The {name} split has no row of {listing(absent)}.")
    texts = {name: set(split.texts) for name, split in task.splits.items()}
    for first, second in combinations(task.splits, 2):
        if shared := sum(text in texts[first] for text in task.splits[second].texts):
            notices.append(
                f"{shared:,} of {len(task.splits[second]):,} {second} texts are also in {first}. "
                "That is a leak too, and flatters the score."
            )
    return notices
