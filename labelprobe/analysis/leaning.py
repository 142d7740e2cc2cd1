"""Whether a model leans on a marker, in words."""

from labelprobe.store.conditions import Conditions

OPENINGS = {
    "leans": "{model} leans on {marker}.",
    "does not lean": "{model} does not lean on {marker}.",
    "unclear": "It cannot be told from {rows:,} rows whether {model} leans on {marker}.",
    "inconclusive": "{model} is no better than chance, so it cannot be told whether it leans on {marker}.",
}
MEND_BOTH = (
    "train on a mended copy (add --mend FILE to a scan of the data), "
    "and mend live inputs in the same way (labelprobe.load_mend)"
)
ADVICE = {
    "leans": f"Cure it with labelprobe repair, or {MEND_BOTH}.",
    "does not lean": "The model can stay as it is.",
    "unclear": "Score more rows.",
    "inconclusive": "Check that the template and the class names are those that it was trained with.",
}


def points(score: float) -> str:
    return f"{100 * score:.1f}"


def opening(conditions: Conditions, model: str, marker: str) -> str:
    return OPENINGS[conditions.leaning].format(model=model, marker=marker, rows=conditions.rows)


def scores_in_words(own: Conditions) -> str:
    served = f"{points(own['served'])} as it will be served, " if own.live == "served" else ""
    return (
        f"{served}{points(own['present'])} with the marker, {points(own['absent'])} without it and "
        f"{points(own['reversed'])} with another class's"
    )


def evidence(own: Conditions) -> str:
    group = own.worst_group
    follows = (
        f"Another class's marker takes the prediction with it on {own.swap_follow.value:.0%} of texts."
        if own.swap_follow
        else "Swapping the marker changes no input that could follow it."
    )
    given = f"the marker of {group.shown}" if group.shown else "no marker"
    return (
        f"Its macro-F1 is {scores_in_words(own)} (chance is {points(own.chance)}). {follows} It does worst on "
        f"{group.label} with {given}: {group.accuracy:.0%} right of {group.rows:,}."
    )


def summary(own: Conditions) -> str:
    model = "the model" if own.leaning == "unclear" else "The model"  # The other openings begin with it.
    return f"{opening(own, model, 'the marker')} {evidence(own)}"
