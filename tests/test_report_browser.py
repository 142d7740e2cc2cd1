"""The page as a reader uses it: sent alone, in Chromium."""

import io
import re
from shutil import copy, which
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from forged import Forge
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.skipif(not which("chromium"), reason="needs Chromium on the PATH, which .ci/run installs")


def store_tokens(folder):
    """Two texts, in which head h of layer l gives token l + h half of its attention."""
    tokens = pd.read_parquet(folder / "alignment.parquet").drop(columns="attention")
    heads = pd.DataFrame([(row, layer, head) for row in (0, 1) for layer in (0, 3) for head in range(3)])
    table = tokens.merge(heads.set_axis(["row", "layer", "head"], axis=1), how="cross").assign(split="validation")
    table["token"] = table.token.mask((table.row == 1) & (table.position == 0), "</script><b>")
    table.assign(attention=np.where(table.position == table.layer + table["head"], 0.5, 0.04)).to_parquet(
        folder / "tokens.parquet"
    )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    forge = Forge(tmp_path_factory.mktemp("out"))
    for layout, scores in ((None, [0.9, 0.92]), (1, [0.3, 0.4]), (8, [0.1, 0.12])):
        store_tokens(forge.seeds(layout, scores, model="new")[0])
    forge.add(None, 0.8, model="old")
    forge.add(8, 0.2, model="old")
    return copy(forge.study().write_report(), tmp_path_factory.mktemp("alone") / "sent.html")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=which("chromium"))


@pytest.fixture
def page(browser, report):
    page, errors, requests = browser.new_page(), [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert (errors, [url for url in requests if not url.startswith(("data:", "blob:"))]) == ([], [report.as_uri()])


def downloaded(page, holder, label):
    with page.expect_download() as download:
        holder.get_by_role("link", name=label).click()
    assert download.value.suggested_filename.endswith({"LaTeX": "tex"}.get(label, label.lower()))
    return download.value.path().read_bytes()


def test_the_contents_reach_every_figure_and_a_figure_gives_its_files(page):
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    linked = page.locator("nav a").evaluate_all("links => links.map(link => link.hash.slice(1))")
    headed = page.locator("main figure h3, .table h3").evaluate_all("headings => headings.map(heading => heading.id)")
    assert set(headed) < set(linked) and len(set(linked)) == len(linked)
    assert downloaded(page, page.locator("figure").first, "PDF").startswith(b"%PDF")
    page.locator(".picture").first.click()
    assert ElementTree.fromstring(downloaded(page, page.locator("dialog"), "SVG")).tag.endswith("svg")
    scores = pd.read_csv(io.BytesIO(downloaded(page, page.locator("dialog"), "CSV")))
    assert scores.macro_f1.tolist() == [0.9, 0.92, 0.3, 0.4, 0.1, 0.12]


def test_the_whole_page_follows_the_filter_and_tables_export_as_shown(page):
    overview, layouts = page.locator("#runs .table").all()
    overview.locator("th", has_text="macro-F1").click()
    page.select_option("#switches [name=layout]", "case-1")
    assert page.locator("section[data-model]:visible h2").all_inner_texts() == ["new"]
    assert "old" not in page.locator("nav a:visible").all_inner_texts()
    assert not re.search("case.8", page.inner_text("main"), re.IGNORECASE)
    assert "leaks in Case 1" in page.inner_text("main")
    for figure in page.locator("section[data-model] figure:visible").all():
        assert figure.locator("[data-veil]:visible").evaluate_all("all => all.map(v => v.dataset.veil)") == ["case-8"]
    for holder in (overview, layouts):
        shown = [row.locator(":is(th, td):visible").all_inner_texts() for row in holder.locator("tr:visible").all()]
        exported = pd.read_csv(io.BytesIO(downloaded(page, holder, "CSV")), header=None, dtype=str, na_filter=False)
        assert exported.to_numpy().tolist() == shown
    latex = downloaded(page, overview, "LaTeX").decode()
    assert re.findall(r"& (excl|case-\d) &.*?& ([\d.]+) ", latex) == [
        ("case-1", "35.0"),
        ("excl", "80.0"),
        ("excl", "91.0"),
    ]
    page.select_option("#switches [name=model]", "old")
    assert "new voc-dir" not in page.inner_text("main")


def test_the_reader_picks_the_text_the_layer_and_the_head(page):
    new, old = page.locator(".token-view").all()
    for name, value in (("text", {"index": 1}), ("layer", {"value": "3"}), ("head", {"value": "2"})):
        new.locator(f"[name={name}]").select_option(**value)
    tokens = new.locator("[data-layout=case-8] .token")
    expect(tokens.nth(5)).to_have_attribute("title", "text, attention 50.0%")
    expect(tokens.first).to_have_text("</script><b>")
    # A folder without tokens by head has each role by head.
    old.locator("[name=text]").select_option(index=1)
    old.locator("[name=layer]").select_option("2")
    old.locator("[name=head]").select_option("11")
    expect(old.locator(".token.role-label")).to_have_attribute("title", "label, attention 100.0%")


def test_the_keyboard_reaches_every_number(page):
    table = page.locator("table").first
    assert table.locator("[tabindex='0']").count() == 1
    table.locator("button").first.focus()
    top = page.evaluate("scrollY")
    for key in (*["ArrowRight"] * 5, "Space"):
        page.keyboard.press(key)
    assert table.locator("[aria-sort=ascending]").inner_text() == "macro-F1" and page.evaluate("scrollY") == top
    page.locator(".picker [name=head]").first.focus()
    for key in ("Tab", "Tab", "Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    assert page.inner_text("#tip") == "label, read position, attention 4.0%"


def test_a_phone_shows_names_beside_scores_and_print_cuts_nothing_off(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for holder in page.locator(".table .scroll").all():
        score = holder.locator("td.number").first.bounding_box()
        assert score["x"] + score["width"] <= 390
        holder.evaluate("holder => holder.scrollLeft = 999")
        assert 0 <= holder.locator("td").first.bounding_box()["x"] < 20
    for token in page.locator(".tokens[data-layout=case-8]").first.locator(".token").all():
        token.focus()
        tip = page.locator("#tip").bounding_box()
        assert tip["x"] >= 0 and tip["x"] + tip["width"] <= 390
    page.set_viewport_size({"width": 720, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 720


def test_a_phone_shows_every_axis_whole_and_the_scores_at_a_size_to_read(page):
    page.set_viewport_size({"width": 390, "height": 800})
    boxes = [picture.bounding_box() for picture in page.locator(".picture:visible").all()]
    assert len(boxes) == page.locator("figure").count() and all(box["x"] + box["width"] <= 390 for box in boxes)
    assert boxes[0]["y"] < page.locator("nav").bounding_box()["y"]
    pixels = "all => all.map(image => image.offsetWidth / image.style.getPropertyValue('--inches') * 9 / 72)"
    assert min(page.locator(".picture[aria-label*=Scores]:visible").evaluate_all(pixels)) > 9.9
    page.locator(".picture[aria-label*=Confusion]").first.click()
    assert min(page.locator("dialog .picture:visible").evaluate_all(pixels)) > 9.9


@pytest.mark.parametrize("width", [390, 700])
def test_focus_is_never_hidden_behind_the_fixed_column(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    seen = """() => {
        const focused = document.activeElement, box = focused.getBoundingClientRect(), y = box.y + box.height / 2;
        return [box.left + 1, box.right - 1].every(x => focused.contains(document.elementFromPoint(x, y)));
    }"""
    buttons = page.locator("table").first.locator("button:visible")
    buttons.first.focus()
    for key in ("End", *["ArrowLeft"] * buttons.count(), *["ArrowRight"] * buttons.count()):
        page.keyboard.press(key)
        assert page.evaluate(seen), page.evaluate("document.activeElement.textContent")
