"""What goes into a paper: figures that fit, both kinds of interval, and rows that can be told apart."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from boxes import text_faults
from forged import STORED, Forge
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats
from sklearn.metrics import f1_score

import labelprobe as lp
from labelprobe.report.charts import PLOTS, ReportFiles, find_chart, panel_chart, panel_charts
from labelprobe.report.statistics import seeds_notice, too_few_seeds
from perturbations import CASES, InputError


@pytest.fixture
def forge(tmp_path):
    return Forge(tmp_path)


@pytest.fixture(scope="module")
def charts():
    return panel_charts(lp.load_study(STORED).panels[0])


@pytest.mark.parametrize("kind", ["scores", "confusion", "attention", "alignment"])
def test_the_paper_style_fits_a_column(charts, kind):
    figure = charts[kind].draw(style="paper")
    assert figure.get_figwidth() == pytest.approx(3.25) and not figure.get_suptitle()
    assert text_faults(figure) == []
    sizes = [text.get_fontsize() for text in figure.findobj(Text) if text.get_text()]
    assert 5.5 < min(sizes) <= max(sizes) < 8


def test_a_size_and_a_title_are_taken_as_given(charts):
    figure = charts["confusion"].draw(figsize=(5, 4), title="$F_1$ by class")
    assert (*figure.get_size_inches(), figure.get_suptitle()) == (5, 4, "$F_1$ by class")
    assert text_faults(figure) == []


def test_a_plot_stays_within_the_users_axes(charts):
    figure = Figure(figsize=(12, 4))
    left, middle, right = figure.subplots(1, 3)
    place = right.get_position().padded(0.001)
    assert charts["scores"].draw(ax=left, title="(a)") is figure
    charts["confusion"].draw(ax=right)
    assert left.get_title() == "(a)" and left.patches and left.get_legend()
    assert not middle.has_data() and not figure.legends and not figure.get_suptitle()
    added = [axes.get_position() for axes in figure.axes if axes not in (left, middle)]
    assert len(added) == 3 and all(place.contains(*box.min) and place.contains(*box.max) for box in added)
    assert tuple(figure.get_size_inches()) == (12, 4)


def test_options_that_cannot_be_met_are_named(charts):
    axes = Figure().subplots(1, 3)
    for options, words in (
        ({"ax": axes}, "has 2 panels"),
        ({"ax": axes[0], "figsize": (3, 3)}, "not both"),
        ({"style": "poster"}, 'no style "poster"'),
        ({"figsize": 3}, "a width and a height"),
        ({"colour": "red"}, "no option colour"),
    ):
        with pytest.raises(InputError, match=words):
            charts["confusion"].draw(**options)


def test_a_label_out_of_sight_gets_no_blank_panel(charts):
    seen = charts["attention"].data.query("layout == 'case-8'")
    unseen = seen.assign(
        layout="case-0", **{name: seen[name].mask(seen.role == "label", 0) for name in ("attention", "uniform")}
    )
    figure = PLOTS["attention"](pd.concat([unseen, seen, seen.assign(layout="case-1")]))
    assert [axes.get_title()[:6] for axes in figure.axes[:-1]] == ["case-8", "case-1"]


def test_a_shared_fit_is_drawn_once(forge):
    forge.add(None, 0.9)
    for case, fit in ((0, "shared"), (2, "shared"), (8, "alone")):
        forge.add(case, 0.5, fit=fit)
    (panel,) = forge.study().panels
    chart = panel_chart(panel, "confusion")
    assert list(chart.data.layout.unique()) == ["excl", "case-0", "case-8"] and "case-2" in chart.layouts
    assert "one fit with case-2" in " ".join(chart.draw().axes[1].get_title().split())
    assert panel_chart(panel, "alignment").data.layout.nunique() == 4


def test_progress_names_only_the_figures_that_are_drawn(tmp_path, blank_figures):
    lines, chart = [], find_chart(lp.load_study(STORED).panels, "confusion")
    files = ReportFiles(tmp_path, {}, lines.append)
    files.figure(chart)
    (tmp_path / "figures").mkdir()
    for name, content in files.new.items():
        (tmp_path / name).write_bytes(content)
    ReportFiles(tmp_path, files.stamps, lines.append).figure(chart)
    assert lines == ["figure 1: confusion"]


def test_the_interval_over_texts_is_scipys_paired_bootstrap(forge):
    random, predicted = np.random.RandomState(0), {}
    for layout, right in ((None, 0.85), (8, 0.6)):
        for seed in (1, 2):
            path = forge.add(layout, right + seed / 100 * right, seed=seed) / "predictions.parquet"
            table = pd.read_parquet(path)
            gold = np.stack(table.gold)[:, 0]
            # The same texts are hard for every run, so an interval that is not paired would be wider.
            hard = np.random.RandomState(1).rand(len(gold)) + 0.1 * random.rand(len(gold)) > right
            guess = np.where(hard, (gold + 1) % 5, gold)
            table.assign(predicted=list(guess[:, None])).to_parquet(path)
            predicted[layout, seed], tested = guess[table.split == "test"], gold[table.split == "test"]

    def difference(gold, *guesses):
        scores = [2 * np.bincount(gold[gold == g], minlength=5) / np.bincount([*gold, *g]) for g in guesses]
        return np.mean(scores[2:]) - np.mean(scores[:2])

    samples = tested, *predicted.values()
    by_sklearn = [f1_score(tested, guess, average="macro") for guess in predicted.values()]
    assert difference(*samples) == pytest.approx(np.mean(by_sklearn[2:]) - np.mean(by_sklearn[:2]))
    expected = stats.bootstrap(samples, difference, paired=True, n_resamples=4000, method="percentile", rng=0)
    (row,) = forge.study().compare(8, "excl").itertuples()
    assert row.basis == "seeds"
    assert (row.texts_low, row.texts_high) == pytest.approx(tuple(expected.confidence_interval), abs=0.01)


def test_a_collapse_that_three_seeds_leave_undecided_is_explained(forge):
    forge.seeds(None, [0.95, 0.96, 0.94])
    for case in (1, 5, 6, 7, 8):
        forge.seeds(case, [0.05, 0.2, 0.35 + case / 100])
    study = forge.study()
    table = study.table("differences")
    assert set(table.frame.reading) == {"undecided"} and "3 seeds are too few" in table.caption
    assert (table.data.texts_high < -0.5).all() and "over texts" in table.header
    notice = seeds_notice([run.record for run in study.runs], 0.005)
    assert notice.values["width"] == round(stats.t.isf(0.005 / 5 / 2, 2) / 3**0.5) and notice.values["enough"] == 5
    assert seeds_notice([run.record for run in study.select(seed=1)], 0.005) is None
    assert too_few_seeds([(5, 5)], 0.005) is too_few_seeds([(3, 1)], 0.05) is None


def test_rows_that_differ_only_in_where_they_are_read_say_so(forge):
    forge.add(8, read_at="last")
    forge.add(replace(CASES[8], name="template"), read_at="label")
    forge.add(1, read_at="last")
    assert forge.study().table().frame.input.tolist() == [
        "label before the text",
        "label, then a full stop, read at the end",
        "label, then a full stop, read where the label is due",
    ]
