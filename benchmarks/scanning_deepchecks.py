"""Deepchecks' checks on some tables, for scanning_found.py, which runs this in a Python with deepchecks[nlp] 0.19.

For each {"columns", "texts", "label"} on standard input, it prints the conditions that fail. Each text column gets
the checks of the suite `data_integrity` that bear on a leak, with that suite's conditions. The other columns get the
tabular check for a feature that predicts the label. Nothing is downloaded, so the properties that need a model or
NLTK's data are left out: language, toxicity, fluency, formality, and those that count sentences, nouns or syllables.
"""

import json
import os
import sys
import warnings
from time import perf_counter

import nltk
import pandas as pd

os.environ["DISABLE_LATEST_VERSION_CHECK"] = os.environ["DISABLE_DEEPCHECKS_ANONYMOUS_TELEMETRY"] = "True"
nltk.download = lambda *_, **__: False
warnings.simplefilter("ignore")

from deepchecks.nlp import TextData, checks  # noqa: E402
from deepchecks.nlp.utils.text_properties import ALL_PROPERTIES  # noqa: E402
from deepchecks.tabular import Dataset  # noqa: E402
from deepchecks.tabular.checks import FeatureLabelCorrelation  # noqa: E402

PROPERTIES = (
    *("Text Length", "Average Word Length", "Max Word Length", "% Special Characters", "% Punctuation"),
    *("Sentiment", "Subjectivity", "URLs Count", "Email Addresses Count"),
)


def failures(check, data, column: str) -> list[str]:
    result = check.run(data)
    found = [each.details for each in result.conditions_results if not each.is_pass()]
    if found and isinstance(check, checks.FrequentSubstrings):
        found = [str(list(result.value["Text"].values()))]
    return [f"{column}: {type(check).__name__}: {details}" for details in found]


def of_text(name: str, texts: list[str], labels: list[str]) -> list[str]:
    data = TextData(texts, label=labels, task_type="text_classification")
    methods = {each["name"]: each["method"] for each in ALL_PROPERTIES if each["name"] in PROPERTIES}
    properties = pd.DataFrame({key: list(map(method, texts)) for key, method in methods.items()}, dtype=float)
    data.set_properties(properties, categorical_properties=[])
    suite = (
        checks.PropertyLabelCorrelation().add_condition_property_pps_less_than(),
        checks.FrequentSubstrings().add_condition_zero_result(),
        checks.SpecialCharacters().add_condition_samples_ratio_w_special_characters_less_or_equal(),
        checks.TextDuplicates().add_condition_ratio_less_or_equal(),
        checks.ConflictingLabels().add_condition_ratio_of_conflicting_labels_less_or_equal(),
    )
    return [line for check in suite for line in failures(check, data, name)]


def of_table(columns: dict[str, list[str]], texts: list[str], label: str) -> dict:
    start, table = perf_counter(), pd.DataFrame(columns)
    found = [line for name in texts for line in of_text(name, table[name].tolist(), table[label].tolist())]
    if others := [name for name in table if name not in (label, *texts)]:
        data = Dataset(table[[*others, label]], label=label, cat_features=others)
        found += failures(FeatureLabelCorrelation().add_condition_feature_pps_less_than(), data, "other columns")
    return {"failed": found, "seconds": perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps([of_table(**given) for given in json.load(sys.stdin)]))
