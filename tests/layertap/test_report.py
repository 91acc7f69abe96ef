"""The report's page, in a browser."""

import io
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from playwright.sync_api import expect, sync_playwright
from scipy.spatial.distance import pdist

import layertap
from layertap.output.results import to_json
from layertap.output.sheet import Line, LineChart, Sheet
from layertap.output.styles import PALETTE
from layertap.reporting.page import write_page
from layertap.reporting.saved import load_result
from reference import random_lines

HOSTILE = 'the mouse </script><b>ran</b> <!-- & &amp; <img src=x onerror="alert(1)"> $data'
LABEL = "<a href='x'>kind</a> %{x}"
RELEASED = Path(__file__).parents[1] / "released/cb9e66e/results"


@pytest.fixture(scope="module")
def made(bert, treebank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    texts = [HOSTILE, *(f"{line.replace('mouse', 'cat')[:20]} mouse and otter" for line in random_lines(19, seed=0))]
    rows = [{"text": text, "kind": "plain" if number else LABEL} for number, text in enumerate(texts)]
    store = layertap.extract(rows, folder / "<i>.store", model=bert, quiet=True)
    layertap.probe(treebank(), target="upos", layers="0-1", control="task", output=folder / "upos.json", quiet=True)
    results = [folder / "upos.json", layertap.compare(store, store, quiet=True)]
    page = layertap.report(store, folder / "r.html", words="mouse,otter", by="kind", results=results, quiet=True)
    return SimpleNamespace(store=store, page=page, texts=texts)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    name = request.param
    if not (path := next(filter(None, map(shutil.which, [name, f"{name}-browser", f"{name}-esr"])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    with sync_playwright() as playwright:
        channel = "moz-firefox" if name == "firefox" else None  # the stock browser, over WebDriver BiDi
        yield getattr(playwright, name).launch(executable_path=path, channel=channel)


@contextmanager
def opened(browser, path, width=1280, **options):
    """It also checks that the page made no request and logged no error."""
    page, trouble = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options), []
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda one: one.url.startswith(("blob:", "data:", path.as_uri())) or trouble.append(one.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def page(browser, made):
    with opened(browser, made.page) as page:
        yield page


def dots(page):
    """Where each occurrence is drawn: (data coordinates, pixels)."""
    found = page.evaluate(
        """() => [...document.querySelectorAll("#map .scatterlayer .point")].map((dot) => {
            const box = dot.getBoundingClientRect(), own = dot.__data__;
            return [own.data, own.x, own.y, box.x + box.width / 2, box.y + box.height / 2];
        })"""
    )
    return np.hsplit(np.array(sorted(found))[:, 1:], 2)


def view(page):
    """The map's left, right, bottom and top, in data coordinates."""
    return page.evaluate("[...map.layout.xaxis.range, ...map.layout.yaxis.range]")


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def values(card):
    """Open the table of a chart's values, and return its rows."""
    card.locator("summary").click()
    card.locator(".values table").wait_for()
    return card.locator(".values tr").evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    )


def download(page, section, kind):
    """A file's name and bytes. Playwright misses Firefox's downloads, so there they are taken from the link."""
    button = page.locator(section).get_by_role("button", name=kind).first
    if page.context.browser.browser_type.name == "chromium":
        with page.expect_download() as saved:
            button.click()
        return saved.value.suggested_filename, saved.value.path().read_bytes()
    page.evaluate(
        """() => {
            const create = (window.create ??= URL.createObjectURL);
            URL.createObjectURL = (blob) => create((window.blob = blob));
            window.saved = new Promise((done) => (HTMLAnchorElement.prototype.click = async function () {
                done([this.download, [...(await window.blob.bytes())]]);
            }));
        }"""
    )
    button.click()
    name, content = page.evaluate("window.saved")
    return name, bytes(content)


def test_hover_shows_the_sentence_as_typed(page, made):
    page.mouse.move(*dots(page)[1][0])
    expect(page.locator("#tip")).to_be_visible()
    assert page.locator("#tip p").all_text_contents() == [HOSTILE, LABEL]
    assert page.locator("#tip mark").text_content() == "mouse"
    assert page.locator("#map-legend button").first.text_content() == LABEL
    assert page.locator("h1").text_content() == "<i>.store"
    assert page.locator("img, i, main a, .sentence b").count() == 0
    page.mouse.move(0, 0)
    expect(page.locator("#tip")).to_be_hidden()
    page.get_by_role("button", name="otter").click()
    page.mouse.move(*dots(page)[1][-1])
    expect(page.locator("#tip mark")).to_have_text("otter")


def test_the_slider_and_the_switches_show_the_stores_vectors(page, made):
    def check(layer, transform):
        vectors = made.store.select(text="mouse").vectors(layer, transform=transform).astype(float)
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        plane = np.linalg.svd(units - units.mean(axis=0))[2][:2]
        np.testing.assert_allclose(pdist(dots(page)[0]), pdist(units @ plane.T), atol=2e-3)
        assert page.locator(".meter b").first.text_content() == f"{1 - pdist(vectors, 'cosine').mean():.2f}"

    check(3, None)
    page.locator("#layer").press("ArrowLeft")
    expect(page.locator("output")).to_have_text("Layer 2")
    check(2, None)
    page.locator("#variant").get_by_role("button", name="z-scored").click()
    check(2, "zscore")
    page.get_by_role("button", name="static").click()
    pixels = dots(page)[1]
    assert len(pixels) == 20
    assert not np.ptp(pixels, axis=0).any()
    page.mouse.move(*pixels[0])
    expect(page.locator("#tip")).to_contain_text("All 20 occurrences")
    page.get_by_role("button", name="contextual").click()
    check(2, "zscore")


def test_results_are_drawn_and_figures_download(page):
    assert page.locator("h2").all_text_contents() == ["Word senses", "Geometry", "Probe for upos", "Comparison"]
    assert page.locator("#section-2 .legend button").all_text_contents() == [
        "probe",
        "control task",
        "H(T|word), by counting",
    ]
    saved = {kind: download(page, "#section-0", kind)[1] for kind in ("PNG", "SVG")}
    assert "mouse, Layer 3" in "".join(ElementTree.XML(saved["SVG"]).itertext())
    pixels = imread(io.BytesIO(saved["PNG"]))[:, :, :3]
    assert (np.abs(pixels - to_rgb(PALETTE[0])).max(axis=2) < 0.25).sum() > 100  # the first sense's dots


def saved_svg(page, section):
    name, content = download(page, section, "SVG")
    return name, " ".join(ElementTree.XML(content).itertext())


def test_a_saved_figure_stands_alone(page, bert):
    name, text = saved_svg(page, "#section-0")
    assert [part for part in (bert.name, "second principal component", "plain") if part not in text] == []
    page.get_by_role("button", name="static").click()
    expect(page.locator("#meters")).to_contain_text("any two contextual rows")
    static_name, text = saved_svg(page, "#section-0")
    assert ("static" in name, "static" in static_name, "as one static vector" in text) == (False, True, True)
    text = saved_svg(page, "#section-2")[1]
    assert (text.count("H(T|R) in bits"), "Probe for upos" in text, bert.name in text) == (2, True, True)
    assert ("Lower is better" in text, "control task" in text, "H(T|word), by counting" in text) == (True, True, True)


def test_the_probe_table_names_the_best_layer_and_explains_itself(page, made):
    best = min(load_result(made.page.with_name("upos.json")).layers, key=lambda layer: layer.h_t_given_r)
    layers, controls = page.locator("#section-2 .table").all()
    expect(layers.locator(".note")).to_contain_text(f"Best layer by H(T|R): {best.layer}.")
    expect(controls.locator(".note")).to_contain_text("a random label for each word type")


def test_the_page_shows_every_fact_and_cell_of_a_sheet(page, made):
    sheet = load_result(made.page.with_name("upos.json")).sheet()
    assert page.locator("#section-2 dd").all_text_contents() == list(sheet.facts.values())
    cells = [cell for table in sheet.tables for row in table.rows for cell in row]
    assert page.locator("#section-2 td").all_text_contents() == cells


def test_an_isolated_label_and_the_zoom_outlast_the_slider(page):
    whole, box = view(page), page.locator("#map").bounding_box()
    page.locator("#map-legend button").last.click()
    expect(page.locator("#map .scatterlayer .point")).to_have_count(19)
    page.mouse.move(box["x"] + 200, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 380, steps=4)
    page.mouse.up()
    assert (zoomed := view(page)) != pytest.approx(whole)
    page.locator("#layer").press("ArrowLeft")
    page.locator("#variant").get_by_role("button", name="z-scored").click()
    assert view(page) == pytest.approx(zoomed, abs=0.02)
    assert page.evaluate("map.data.map(({ visible }) => visible)") == [False, True]
    assert page.locator("#layer").get_attribute("aria-valuetext") == "Layer 2"
    page.mouse.dblclick(box["x"] + 150, box["y"] + 60)
    page.wait_for_function("([low]) => Math.abs(map.layout.xaxis.range[0] - low) < 0.02", arg=whole)


def test_the_keyboard_reaches_the_legend_and_the_dots(page, made):
    page.locator("#map").press("ArrowRight")
    expect(page.locator("#tip .sentence")).to_have_text(HOSTILE)
    for count in (19, 20):
        page.locator("#map-legend button").last.press("Enter")
        expect(page.locator("#map .scatterlayer .point")).to_have_count(count)
    page.locator("#map-legend button").first.press("Shift+Enter")
    page.locator("#map").press("ArrowLeft")
    expect(page.locator("#tip .sentence")).to_have_text(made.texts[-1])


def test_the_map_zooms_by_button_and_by_key_and_marks_its_dot(page):
    def width():
        left, right, *_ = view(page)
        return right - left

    def is_marked(dot):
        return centre(page.locator("#ring")) == pytest.approx(dots(page)[1][dot], abs=2)

    whole, whole_width, the_map = view(page), width(), page.locator("#map")
    expect(page.locator("#ring")).to_be_hidden()
    page.get_by_role("button", name="Zoom in").click()
    page.get_by_role("button", name="Zoom in").click()
    page.get_by_role("button", name="Zoom out").click()
    assert width() == pytest.approx(whole_width / 1.6, rel=0.05)
    page.get_by_role("button", name="Reset").click()
    assert view(page) == pytest.approx(whole, abs=0.02)

    the_map.press("ArrowRight")
    assert is_marked(0)
    for key in "++++++-":
        the_map.press(key)
    assert width() == pytest.approx(whole_width / 1.6**5, rel=0.05)
    assert np.reshape(view(page), (2, 2)).mean(axis=1) == pytest.approx(dots(page)[0][0], abs=0.01)
    the_map.press("ArrowRight")  # The view follows the next dot.
    assert is_marked(1)
    left = view(page)[0]
    the_map.press("Shift+ArrowRight")
    assert view(page)[0] == pytest.approx(left + width() / 5, abs=0.005)
    the_map.press("0")
    assert view(page) == pytest.approx(whole, abs=0.02)
    page.locator("#layer").press("ArrowLeft")  # The ring stays with its dot.
    assert is_marked(1)
    expect(page.locator("#tip")).to_be_hidden()


def test_a_zoom_does_not_lose_the_static_vector(page):
    for key in ["+"] + ["Shift+ArrowUp"] * 7:
        page.locator("#map").press(key)
    expect(page.locator("#no-dots")).to_be_visible()
    zoomed = view(page)
    page.get_by_role("button", name="static").click()
    left, right, bottom, top = view(page)
    assert (left < 0 < right, bottom < 0 < top) == (True, True)
    expect(page.locator("#no-dots")).to_be_hidden()
    page.get_by_role("button", name="contextual").click()
    assert view(page) == pytest.approx(zoomed, abs=0.02)


def test_every_chart_has_a_note_and_a_table_and_one_legend_serves_a_section(page, made):
    charts = page.locator(".card:has(.plot)")
    assert charts.count() == page.locator(".card:has(.plot) summary").count() == 10
    assert all(charts.locator(".about .note").all_text_contents())
    probe = load_result(made.page.with_name("upos.json"))
    header, *rows = values(page.locator("#section-2 .card").nth(1))
    assert header == ["layer", "probe", "control task"]
    assert [row[1].split()[0] for row in rows] == [f"{layer.accuracy:.4f}" for layer in probe.layers]

    assert values(page.locator("#section-0"))[1][::3] == [LABEL, HOSTILE]
    page.locator("#layer").press("ArrowLeft")
    places = page.locator("#section-0 td.right").all_text_contents()
    np.testing.assert_allclose(np.array(places, float).reshape(-1, 2), dots(page)[0], atol=1e-4)

    page.locator("#section-2 .legend").get_by_role("button", name="control task").click()
    shown = "(plots) => plots.map(({ data }) => data.filter((one) => one.name && one.visible).map(({ name }) => name))"
    assert page.locator("#section-2 .plot").evaluate_all(shown) == [["control task"], ["control task"]]


def test_a_heat_maps_tip_names_its_axes_and_two_runs_are_told_apart(browser, tmp_path):
    both = load_result(RELEASED / "attention.json")
    one = replace(both, models=both.models[:1], similarity=())
    results = [one, replace(one, records=1)]
    with opened(browser, layertap.report(None, tmp_path / "a.html", results=results)) as page:
        headings = page.locator("h2").all_text_contents()
        assert headings == [f"Attention · corpus: {result.sheet().facts['corpus']}" for result in results]
        assert download(page, "#section-0", "SVG")[0] != download(page, "#section-1", "SVG")[0]
        card = page.locator("#section-0 .card", has_text="Attention to the next token")
        card.locator(".nsewdrag").hover(position={"x": 5, "y": 5}, force=True)
        head = max(one.models[0].heads, key=lambda head: (head.layer, -head.head))  # at the top left
        expect(card.locator(".hovertext .line")).to_have_text(
            [f"layer: {head.layer}", "head: 0", f"{head.following:.3f}"]
        )
        assert values(card)[-1][:2] == [str(head.layer), f"{head.following:.3f}"]


def test_a_line_bridges_its_gaps_on_an_axis_drawn_to_scale(browser, tmp_path):
    heights, intervals = [1, None, 2, 3], [(0.5, 1.5), None, (1.5, 2.5), (2.5, 3.5)]
    lines = [Line("<b>joined", heights, intervals, bridges_gaps=True), Line("broken", heights, intervals)]
    chart = LineChart("Depth", ["0", "0.1", "0.25", "1"], lines, "A note.", {"floor": 0}, "depth")
    write_page(tmp_path / "a.html", "Results", [], [Sheet("Models", charts=[chart])])
    with opened(browser, tmp_path / "a.html") as page:
        traces = page.locator(".plot").evaluate("({ data }) => data.map(({ x, y }) => [x, y])")
        band, joined, bar, short_band, broken, _ = traces
        assert (joined, broken) == ([[0, 0.25, 1], [1, 2, 3]], [[0, 0.1, 0.25, 1], heights])
        assert [set(x) for x, _ in (band, bar, short_band)] == [{0, 0.25, 1}, {0}, {0.25, 1}]
        area, level = page.locator(".nsewdrag").bounding_box(), page.locator(".js-line").last.bounding_box()
        assert area["y"] + area["height"] - level["y"] > 10  # The reference line is clear of the axis.
        page.mouse.move(*centre(page.locator(".point").nth(1)))
        expect(page.locator(".hovertext")).to_contain_text("depth: 0.25<b>joined: 2.0000")
        assert values(page.locator(".card"))[2] == ["0.1", "", "-"]


@pytest.fixture(scope="module")
def ten_labels(bert, tmp_path_factory):
    """A page whose map has ten long labels, with a probe's wide tables and the comparison of two fine-tuning runs."""
    folder = tmp_path_factory.mktemp("labels")
    texts = [f"{line.replace('mouse', 'cat')[:20]} mouse" for line in random_lines(20, seed=1)]
    rows = [{"text": text, "kind": f"a label with a long name, number {n % 12}"} for n, text in enumerate(texts)]
    store = layertap.extract(rows, folder / "s", model=bert, layers=3, quiet=True)
    tuned = load_result(RELEASED / "finetune.json")
    results = [RELEASED / "probe.json", tuned, replace(tuned, ablate=("position",))]
    return layertap.report(store, folder / "r.html", words="mouse", by="kind", results=results, quiet=True)


def test_at_400_pixels_the_map_keeps_its_size_and_tables_show_every_cell(browser, ten_labels):
    with opened(browser, ten_labels, width=400) as page:
        assert page.locator("#map-legend button").count() == 10
        area = page.locator("#map .nsewdrag").bounding_box()
        assert min(area["width"], area["height"]) > 240
        page.wait_for_function(
            "[...document.querySelectorAll('.scroll')].every((one) => one.scrollWidth <= one.clientWidth)"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        last_score = page.locator("td").last
        assert last_score.evaluate("(cell) => getComputedStyle(cell, '::before').content") in (
            '"baseline"',
            "attr(data-header)",
        )


def test_a_finger_opens_and_closes_a_sentence_and_scrolls_the_page(browser, made):
    if browser.browser_type.name == "firefox":
        pytest.skip("Playwright cannot tap in a stock Firefox")
    with opened(browser, made.page, width=400, has_touch=True) as page:
        for closer in (page.locator("#tip button"), page.locator("#map .xtitle"), page.locator("h2").first):
            page.touchscreen.tap(*dots(page)[1][0])
            expect(page.locator("#tip .sentence")).to_be_visible()
            expect(page.locator("#tip .sentence")).to_have_text(HOSTILE)
            page.touchscreen.tap(*centre(closer))
            expect(page.locator("#tip")).to_be_hidden()

        browser_itself = page.context.new_cdp_session(page)
        for chart in ("#map", ".plot.lines", ".plot.heatmap"):
            page.locator(chart).first.evaluate("(plot) => plot.scrollIntoView({ block: 'center' })")
            (x, y), before = centre(page.locator(chart).first), page.evaluate("scrollY")
            swipe = [("touchStart", [0]), *(("touchMove", [step]) for step in range(20, 101, 20)), ("touchCancel", [])]
            for kind, rises in swipe:
                points = [{"x": x, "y": y - rise} for rise in rises]
                browser_itself.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            page.wait_for_function("(before) => scrollY > before + 40", arg=before)


def test_a_search_marks_its_word(browser, made, tmp_path):
    found = layertap.search(made.store, row=1, layers=3, top=2)
    with opened(browser, layertap.report(None, tmp_path / "a.html", results=found)) as page:
        assert page.locator("h2").text_content() == "Search for “mouse”"
        assert (page.locator("dd .sentence").text_content(), page.locator("dd mark").text_content()) == (
            HOSTILE,
            "mouse",
        )
        assert page.locator("td mark").all_text_contents() == [hit.text for hit in found.layers[0].hits]


def test_a_label_keeps_its_colour_from_word_to_word(page):
    def colour():
        return page.evaluate("map.data.find(({ name }) => name === 'plain').marker.color")

    first = colour()
    page.get_by_role("button", name="otter").click()  # there it is the only label
    assert colour() == first == PALETTE[1]


def test_a_neurons_highest_rows_are_shown(browser, cli, bert, write, tmp_path):
    store = layertap.extract([HOSTILE], tmp_path / "s", model=bert, sites="neurons", quiet=True)
    found = write("a.json", cli("search", store.path, "--sites", "neurons", "--layers", 2, "--dim", 5, "--json").out)
    with opened(browser, layertap.report(None, tmp_path / "a.html", results=found)) as page:
        assert page.locator("h2").text_content() == "Search for dimension 5"
        _, row, context = page.locator("td").all_text_contents()[:3]
    assert int(row) == store.at("neurons").vectors(2)[:, 5].argmax()
    assert context == HOSTILE


def test_the_studies_of_position_and_attention_are_drawn(browser, bert, made, tmp_path):
    rows = [{"text": text, "long": len(text) > 34} for text in made.texts]
    layertap.finetune(
        rows, target="long", model=bert, output=tmp_path / "tuned", epochs=1, ablate="position", quiet=True
    )
    results = [
        layertap.position(made.store, layers=0, where={"index": [0, 1]}, quiet=True),
        layertap.position(model=[bert, tmp_path / "tuned"], max_length=10),
        layertap.position(reordering=made.texts, model=bert, layers=1, examples=20, epochs=1, quiet=True),
        layertap.attention(made.texts, model=[bert, tmp_path / "tuned"], quiet=True),
    ]
    files = [tmp_path / f"{number}.json" for number in range(len(results))]
    for file, result in zip(files, results, strict=True):
        file.write_text(to_json(result))
    assert list(map(load_result, files)) == results
    results = [*files, tmp_path / "tuned/finetune.json"]
    with opened(browser, layertap.report(None, tmp_path / "a.html", results=results)) as page:
        titles = [
            "Absolute position",
            "Position embeddings",
            "Word reordering",
            "Attention",
            "Fine-tuning for long, without position",
        ]
        assert page.locator("h2").all_text_contents() == titles
        assert page.locator(".plot").count() == page.locator(".plot.js-plotly-plot").count() > 20
