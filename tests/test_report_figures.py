"""No figure has overlapping or clipped text, or fonts that a publisher refuses."""

from functools import partial

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from boxes import text_faults
from forged import STORED
from matplotlib.backends.backend_pdf import PdfPages

import labelprobe as lp
from labelprobe.plots.style import Canvas, inches, wrapped
from labelprobe.report.charts import PLOTS, panel_charts

LONG = "a_very_long_name_of_something_that_A_USER_WROTE_with_$x^{$_in_it_and_more_WWWWWWWWWW"
CHINESE = "建筑设计防火规范中关于疏散楼梯间与前室的强制性条文及其解释说明"


def names(count):
    return [f"{at} {(LONG, CHINESE, 'x')[at % 3]}" for at in range(count)]


def for_layouts(table, count):
    return pd.concat(table.assign(layout=name, input="label after “Answer:”, then more words") for name in names(count))


@pytest.fixture(scope="module")
def stored():
    """The table of each figure of the stored Case 8."""
    charts = panel_charts(lp.load_study(STORED).panels[0])
    return {kind: chart.data.query("layout == 'case-8'") for kind, chart in charts.items()}


def test_the_check_sees_overlapping_and_clipped_text():
    with (canvas := Canvas()).open(3, 1, "Is it seen?"):
        figure = canvas.figure
        figure.text(0.3, 0.3, "145")
        figure.text(0.33, 0.3, "153")
        figure.text(0.9, 0.5, "off the edge")
    assert text_faults(figure) == ["off the edge", ("145", "153")]


def test_a_name_is_wrapped_before_it_is_cut():
    assert wrapped("case-8: label, then a full stop", 1.3) == "case-8: label, then\na full stop"
    cut = wrapped(f"start {CHINESE * 5} end", 1.2)
    assert cut.startswith("start") and cut.endswith("end") and cut.count("\n") == 2 and inches(cut) <= 1.2


@pytest.mark.parametrize(("classes", "layouts"), [(2, 10), (10, 2), (30, 1), (77, 4)])
def test_confusion_matrices(classes, layouts):
    cells = pd.MultiIndex.from_product([names(classes)] * 2, names=["gold", "predicted"]).to_frame(index=False)
    assert text_faults(PLOTS["confusion"](for_layouts(cells.assign(texts=14515), layouts))) == []


@pytest.mark.parametrize("classes", [2, 77])
def test_multi_label_shares(classes):
    table = pd.DataFrame({"class": names(classes), "gold_share": 0.2, "predicted_share": 0.013})
    assert text_faults(PLOTS["confusion"](for_layouts(table, 3))) == []


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("attention", 5),
        ("attribution", 4),
        ("patching", 2),
        ("logit_lens", 4),
        ("ablation", 4),
        ("knockout", 9),
        ("onset", 2),
    ],
)
def test_figures_of_many_layouts(stored, kind, layouts):
    assert text_faults(PLOTS[kind](for_layouts(stored[kind], layouts))) == []


def test_layers_are_whole_numbers_in_a_table_read_from_csv(stored):
    figure = PLOTS["patching"](stored["patching"].astype({"layer": float}))
    ticks = [tick.get_text() for axes in figure.axes[:2] for tick in axes.get_yticklabels()]
    assert ticks
    assert all(tick.isdigit() for tick in ticks)


def test_scores_fields_reliability_and_repair(stored):
    scores = for_layouts(stored["scores"], 10).assign(
        name=names(10), verdict=["leak", "mismatch"] * 5, is_baseline=True
    )
    fields = pd.DataFrame({"field": [*names(3), "(label)"], "attention": 0.3, "pretrained": np.nan, "uniform": 0.2})
    scored = {"value": 0.5, "low": 0.4, "high": 0.6}
    levels = pd.DataFrame({"at": [0, 0.5, 0.98, 0.99, 1], "leak_bits": [0, 0.5, 2.2, 2.25, 2.3], **scored})
    sweep = {"sweep": "reliability", "trained": 1.0, "excl": 0.9, "chance": 0.2}
    repairs = pd.DataFrame({"stage": ["before", "after"], "change": "drop the label", "verdict": "leak", **scored})
    tables = {
        "scores": scores,
        "fields": for_layouts(fields, 3),
        "reliability": for_layouts(levels, 2).assign(series=lambda table: table.layout, **sweep),
        "repair": for_layouts(repairs, 3),
    }
    assert {kind: text_faults(PLOTS[kind](table)) for kind, table in tables.items()} == {kind: [] for kind in tables}
    assert [text_faults(PLOTS[kind](tables[kind], style="narrow")) for kind in ("scores", "repair")] == [[], []]


@pytest.mark.parametrize(
    ("form", "true_type", "type_3"),
    [("pdf", b"/CIDFontType2", b"/Subtype /Type3"), *((f, b"/FontType 42", b"/FontType 3") for f in ("ps", "eps"))],
)
def test_a_saved_figure_has_no_type_3_font(tmp_path, form, true_type, type_3):
    before, path = dict(mpl.rcParams), tmp_path / f"figure.{form}"
    lp.load_study(STORED).plot().savefig(path)
    assert true_type in path.read_bytes() and type_3 not in path.read_bytes()
    assert dict(mpl.rcParams) == before


def test_a_page_of_a_users_own_pdf_is_written_as_matplotlib_writes_it(tmp_path):
    """Its fonts are embedded later, by the user's settings. Text encoded for another type would be garbled."""
    figure = lp.load_study(STORED).plot()
    figure.png()
    figure.set_layout_engine(None)
    for name, save in (("ours", figure.savefig), ("plain", partial(mpl.figure.Figure.savefig, figure))):
        with PdfPages(tmp_path / name, metadata={"CreationDate": None}) as pages:
            save(pages, format="pdf")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "plain").read_bytes()


def test_a_long_input_with_many_read_positions_is_wrapped():
    tokens = pd.DataFrame({"token": ["防火", "WWWWWWWWWWWWWWWWWWWW", "1"] * 25, "role": ["text", "cue", "label"] * 25})
    tokens = tokens.assign(visible=True, read=tokens.role != "text", target=["", CHINESE, "1"] * 25)
    figure = PLOTS["alignment"](for_layouts(tokens, 2))
    assert text_faults(figure) == [] and figure.get_figwidth() <= 11
