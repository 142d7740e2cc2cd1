"""Two other tools on the scan's planted files: python benchmarks/scanning_rivals.py DATA_FOLDER.

It needs `pip install "cleanlab[datalab]"`. Both see each row's cells as one text, and neither reads options or pairs.
"""

import contextlib
import io
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from cleanlab import Datalab
from scanning_disguises import FIRST_SET
from scanning_planted import Planted, all_planted, outcome
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

WORD, TOP = r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]{2,}", 3


def fitted(texts: list[str], targets: np.ndarray) -> tuple[list[str], pd.DataFrame]:
    """A bag of words' top features for each class, and Datalab's issues by row."""
    vectorizer, model = TfidfVectorizer(token_pattern=WORD, sublinear_tf=True), LogisticRegression(C=10)
    bag = vectorizer.fit_transform(texts)
    weights = model.fit(bag, targets).coef_
    weights = np.vstack([weights, -weights]) if len(weights) == 1 else weights
    top = vectorizer.get_feature_names_out()[np.argsort(-weights, axis=1)[:, :TOP]].ravel().tolist()
    probabilities = cross_val_predict(model, bag, targets, method="predict_proba")
    lab = Datalab({"label": targets}, label_name="label", verbosity=0)
    with contextlib.redirect_stdout(io.StringIO()):
        lab.find_issues(features=TruncatedSVD(100, random_state=0).fit_transform(bag), pred_probs=probabilities)
    return top, lab.get_issues()


def compare(planted: Planted) -> dict:
    corpus, targets = planted.corpus, planted.corpus.targets[:, 0]
    top, issues = fitted([" ".join(cells) for cells in zip(*map(corpus.texts, corpus.columns), strict=True)], targets)
    if planted.kind == "duplicate":
        return {"kind": planted.kind, "words": False, "datalab": issues.is_near_duplicate_issue[400:440].mean() >= 0.5}
    texts = corpus.texts(planted.column)
    added = pd.Series(
        [
            word
            for row in planted.changed
            for word in set(re.findall(WORD, texts[row].lower())) - set(re.findall(WORD, planted.before[row].lower()))
        ]
    ).value_counts()
    before = fitted(planted.before, targets)[1]
    flags = [name for name in issues if name.startswith("is_") and name in before]
    return {
        "kind": planted.kind,
        "words": any(added.get(word, 0) >= 5 for word in top),
        # Any kind of issue that it raises on 5% more of the rows counts, though none of them names a marker.
        "datalab": (issues[flags].mean() - before[flags].mean()).max() >= 0.05,
        "label issues": issues.is_label_issue.sum(),
        "label issues before": before.is_label_issue.sum(),
    }


def main(folder: Path, every: int = 3) -> None:
    """Of the files whose marker is right in 90% of rows, every third is compared, which goes round the sets."""
    warnings.simplefilter("ignore")
    files = [each for each in all_planted(folder, FIRST_SET, 0.9) if not each.corpus.options][::every]
    results = pd.DataFrame(compare(each) | {"scan": outcome(each, 0.9)["found"]} for each in files)
    print(f"| kind | files | scan | a planted word in a class's top {TOP} | Datalab raises more issues |")
    print("|---|---|---|---|---|")
    for kind, cases in [*results.groupby("kind", sort=False), ("all", results)]:
        print(f"| {kind} | {len(cases)} | {cases.scan.sum()} | {cases.words.sum()} | {cases.datalab.sum()} |")
    counts = results[["label issues before", "label issues"]].mean()
    print(f"\nDatalab's label issues in a file: {counts.iloc[0]:.0f} without the marker, {counts.iloc[1]:.0f} with it")


if __name__ == "__main__":
    typer.run(main)
