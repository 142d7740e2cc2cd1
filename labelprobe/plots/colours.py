"""One colour for a role or a verdict everywhere, from the Okabe-Ito colour-blind-safe palette."""

ROLE_COLOURS = {
    "special": "#D9D9D9",
    "instruction": "#CC79A7",
    "lead": "#F0E442",
    "text": "#A6D5F2",
    "cue": "#7FCEB9",
    "label": "#EE8A45",
    "slot": "#FFFFFF",
    "trailer": "#F2CF7F",
}
VERDICT_COLOURS = {"safe": "#0072B2", "suspect": "#CC79A7", "mismatch": "#E69F00", "leak": "#D55E00"}
SERIES_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
POSITIVE, NEGATIVE = "#00304D", "#B30000"
