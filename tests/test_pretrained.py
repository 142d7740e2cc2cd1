"""Real tokenizers and one real model."""

from math import log2

import pandas as pd
import pytest

import labelprobe as lp

pytestmark = pytest.mark.pretrained

# excl, then Cases 0-8: safe, leak or mismatch.
VERDICTS = {
    ("encoder", "lab"): "sllsslllll",
    ("encoder", "voc"): "sllmslllll",
    ("decoder", "lab"): "sllmslllll",
    ("decoder", "voc"): "sslsssllll",
}
TOKENIZERS = {
    "openai-community/gpt2": "decoder",
    "HuggingFaceTB/SmolLM2-135M": "decoder",
    "google-bert/bert-base-uncased": "encoder",
    "google-bert/bert-base-chinese": "encoder",
    "FacebookAI/roberta-base": "encoder",
}
NAMES = {
    "en": "story culture PlayMusic sports finance house car card_arrival tech military travel world stock farm game",
    "zh": "故事 文化 娱乐 体育 财经 房产 汽车 教育 科技 军事 旅游 国际 股票 农业 游戏",
}
TEXT = {"en": "This is text number {}.", "zh": "这是第{}段文本。"}


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_all_forty_verdicts(name, language):
    for count in (2, 7, 15):
        for classes in (NAMES[language].split()[:count], list(range(count))):
            rows = pd.DataFrame({"text": map(TEXT[language].format, range(3 * count)), "label": classes * 3})
            verdicts = lp.perturb(rows, model=name, head="both", dry_run=True).verdicts
            for head, table in verdicts.groupby("head"):
                assert "".join(table.verdict.str[0]) == VERDICTS[TOKENIZERS[name], head], (classes, head)
            assert verdicts.query("verdict == 'leak'").leak_bits.tolist() == pytest.approx(
                [log2(count)] * (verdicts.verdict == "leak").sum()
            )


def test_distilgpt2_holds_on_case_0_and_collapses_on_case_8(tmp_path, no_report):
    study = lp.perturb(cases=[0, 8], epochs=2, eval_rows=40, probe_rows=10, out=tmp_path, progress=False)
    results = study.results.query("split == 'test'").set_index("layout")
    assert results.macro_f1["excl"] > 0.7
    assert results.outcome.tolist() == ["held", "held", "collapsed"]
    assert results.swap_follow[["case-0", "case-8"]].tolist() == [0, 1]
