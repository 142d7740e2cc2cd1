"""Fits in one packed line beside the same fits one after another: python benchmarks/together.py DATA.

Each fit is one epoch of a few steps, with another seed. Only the steps are timed. Repeats are interleaved.
"""

from statistics import median

import typer

import labelprobe as lp
from labelprobe.experiments.plan import plan_runs
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.together import Member, train_together
from labelprobe.models.training import Fit
from labelprobe.spec import DEFAULT_MODEL


def main(
    data: str,
    model: str = DEFAULT_MODEL,
    fits: int = 4,
    train_per_class: int = 7,
    repeats: int = 3,
    device: str = "auto",
    dtype: str = "float32",
) -> None:
    settings = {"model": model, "dtype": dtype, "epochs": 1, "train_per_class": train_per_class, "eval_rows": 8}
    planned = plan_runs(lp.load_task(data), [lp.RunSpec.checked(settings | {"seed": seed}) for seed in range(fits)])
    members = [Member(plan.spec, plan.prompt, task) for plan, task, _ in planned]
    backbone = shared_backbone(planned[0].pretrained, device, dtype)

    def alone(member: Member) -> float:
        longest = longest_in(member.task, member.prompt, backbone.pretrained)
        with Classifier(backbone, member.spec, member.prompt, longest) as classifier:
            fit = Fit(classifier, member.task)
            fit.train()
        return fit.state.tally.seconds

    alone(members[0])
    ratios = []
    for _ in range(repeats):
        states = train_together(backbone, members)
        if states is None:
            raise typer.BadParameter(f"{model} has no fast path.")
        ratios.append(sum(map(alone, members)) / sum(state.tally.seconds for state in states))
    print(f"{fits} fits together are {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    typer.run(main)
