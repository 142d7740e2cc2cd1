"""Gauge: how far a model leans on a label or a marker, measured again and again as its weights change."""

import numpy as np

from labelprobe.data.metrics import f1_scores
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Split
from labelprobe.encoding.replies import lacks_gold_replies
from labelprobe.models.classifier import Classifier
from labelprobe.probing.contrast import condition_inputs, conditions_table, shown_role
from labelprobe.probing.measuring import attention_shares
from labelprobe.store.conditions import NAMES

ATTENDED_SHARE = 0.25  # Of the rows. Attention varies less from row to row than being right does.


class Gauge:
    """The rows of `split` are encoded once."""

    def __init__(self, classifier: Classifier, split: Split, classes: tuple[str, ...]) -> None:
        self.classifier, self.split, self.classes = classifier, split, classes
        self.inputs = _, by_condition = condition_inputs(classifier, split)
        some = stratified_rows(split, max(1, round(ATTENDED_SHARE * len(split))))
        self.attended = [classifier.visible(by_condition["present"][row]) for row in some]

    def measure(self) -> dict[str, float]:
        """Macro-F1 in each condition, `swap_follow` (NaN if no row could follow), and the attention to what is shown:
        `label_attention` over all heads, and `top_head_attention` of the one that gives it most. What needs gold
        replies is NaN if the rows lack them.
        """
        table = conditions_table(self.classifier, self.split, self.classes, inputs=self.inputs)
        predicted = {name: np.stack(rows.predicted) for name, rows in table.groupby("condition")}
        values = {
            name: f1_scores(self.split.targets, predicted[name])["macro_f1"] for name in NAMES if name in predicted
        }
        shown, texts = shown_role(self.classifier), attention_shares(self.classifier, self.attended)
        heads = np.mean([sum(share * (part[0] == shown) for part, share in text.items()) for text in texts], axis=0)
        values |= {"swap_follow": table.swap_follow.mean(), "label_attention": heads.mean()}
        values["top_head_attention"] = heads.max()
        if lacks_gold_replies(self.classifier.prompt, self.split):
            generated = (*NAMES, "swap_follow") if self.classifier.marking else ("absent",)
            values = {name: value if name in generated else np.nan for name, value in values.items()}
        return {name: float(value) for name, value in values.items()}
