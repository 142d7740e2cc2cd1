"""The instruction that an `inst` strategy puts before every input."""

from collections.abc import Sequence

from perturbations.wording import Wording


def write_instruction(
    style: str,
    wording: Wording,
    classes: Sequence[str],
    codes: Sequence[str] | None,
    examples: Sequence[tuple[str, str]] = (),
    multi_label: bool = False,
) -> str:
    """Fill one of the wording's instructions. `examples` are pairs of a text and its answer.

    Without `codes`, where the answer is a name or a row of values, the classes are listed by name.
    """
    entries = classes if codes is None else [f"{code}: {name}" for code, name in zip(codes, classes, strict=True)]
    text = wording.instructions[style].format(
        classes=", ".join(entries),
        examples="\n".join(f"{example} {wording.cue} {answer}" for example, answer in examples),
    )
    if multi_label:
        text = f"{wording.instructions['multi-label'].format()}\n{text}"
    return text.rstrip("\n") + "\n"
