import io
import json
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
from layertap.output.sheet import PALETTE
from layertap.reporting.saved import load_result
from reference import random_lines

HOSTILE = 'the mouse </script><b>ran</b> <!-- & &amp; <img src=x onerror="alert(1)"> $data'
LABEL = "<a href='x'>kind</a> %{x}"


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
def opened(browser, path, **options):
    """It also checks that the page made no request and logged no error."""
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True, **options), []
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
    assert page.locator("#map .legendtext").first.text_content() == LABEL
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
    page.get_by_role("button", name="z-scored").click()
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
    assert page.locator("#section-2 .legendtext").all_text_contents()[:2] == ["probe", "control task"]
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
    def view():
        return page.evaluate("[...map.layout.xaxis.range, ...map.layout.yaxis.range]")

    whole, box = view(), page.locator("#map").bounding_box()
    page.locator("#map .legendtoggle").last.click()
    expect(page.locator("#map .scatterlayer .point")).to_have_count(19)
    page.mouse.move(box["x"] + 200, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 380, steps=4)
    page.mouse.up()
    assert (zoomed := view()) != pytest.approx(whole)
    page.locator("#layer").press("ArrowLeft")
    page.get_by_role("button", name="z-scored").click()
    assert view() == pytest.approx(zoomed, abs=0.02)
    assert page.evaluate("map.data.map(({ visible }) => visible)") == ["legendonly", True]
    assert page.locator("#layer").get_attribute("aria-valuetext") == "Layer 2"
    page.mouse.dblclick(box["x"] + 150, box["y"] + 60)
    page.wait_for_function("([low]) => Math.abs(map.layout.xaxis.range[0] - low) < 0.02", arg=whole)


def test_the_keyboard_reaches_the_legend_and_the_dots(page, made):
    page.locator("#map").press("ArrowRight")
    expect(page.locator("#tip .sentence")).to_have_text(HOSTILE)
    for count in (19, 20):
        page.locator("#colours button").last.press("Enter")
        expect(page.locator("#map .scatterlayer .point")).to_have_count(count)
    page.locator("#colours button").first.press("Shift+Enter")
    page.locator("#map").press("ArrowLeft")
    expect(page.locator("#tip .sentence")).to_have_text(made.texts[-1])


def test_a_tap_shows_the_sentence(browser, made):
    if browser.browser_type.name == "firefox":
        pytest.skip("Playwright cannot tap in a stock Firefox")
    with opened(browser, made.page, has_touch=True) as page:
        page.touchscreen.tap(*dots(page)[1][0])
        expect(page.locator("#tip .sentence")).to_be_visible()
        expect(page.locator("#tip .sentence")).to_have_text(HOSTILE)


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


def test_figures_are_saved_and_words_are_suggested(cli, made, drawn, tmp_path):
    command = "report", made.store.path, "-o", tmp_path / "a.html", "--layers", 3, "--figures", tmp_path / "new"
    assert cli(*command, "--where", "text=mouse").code == 0
    names = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert names == [f"{stem}.{kind}" for stem in ("01-senses-of-mouse", "02-geometry") for kind in ("png", "svg")]
    assert sum(map(len, drawn[0]["Layer 3, raw"].dots)) == len(made.store.select(text="mouse"))
    assert "--overwrite" in cli(*command).err


def test_figures_leave_out_a_section_that_has_no_chart(tmp_path):
    intact = load_result(Path(__file__).parents[1] / "released/cb9e66e/results/finetune.json")
    results = [intact, replace(intact, ablate=("position",))]
    page = layertap.report(None, tmp_path / "a.html", results=results, figures=tmp_path / "figures")
    assert "With and without position" in page.read_text()
    assert len(list((tmp_path / "figures").glob("*.png"))) == 2


def test_a_saved_result_loads_as_it_was(made, tmp_path):
    studies = {
        layertap.geometry: {},
        layertap.senses: {"word": "mouse", "by": "kind"},
        layertap.compare: {"second": made.store},
    }
    for study, options in studies.items():
        result = study(made.store, **options, layers="2-3", output=tmp_path / "a.json", overwrite=True, quiet=True)
        assert load_result(tmp_path / "a.json") == result


@pytest.mark.parametrize("content", ["", "[1]", '{"layers": []}', '{"model": 1'])
def test_a_file_that_is_no_result_is_refused(cli, made, write, tmp_path, content):
    result = cli("report", made.store.path, "-o", tmp_path / "a.html", "--results", write("x.json", content))
    assert (result.code, "x.json is not" in result.err) == (2, True)


def test_a_saved_geometry_stands_in_only_for_the_same_vectors(made, tmp_path):
    def geometries(**options):
        page = layertap.report(
            made.store, tmp_path / "a.html", words="mouse", layers=1, overwrite=True, quiet=True, **options
        )
        return page.read_text().count('"title": "Geometry"')

    saved = layertap.geometry(made.store, layers=1, quiet=True)
    assert geometries(results=saved) == 1
    for change in ({"where": "kind=plain"}, {"transform": "center"}, {"fit_on": made.store.select(text="and")}):
        assert geometries(results=saved, **change) == 2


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
        titles = ["Absolute position", "Position embeddings", "Word reordering", "Attention", "Fine-tuning for long"]
        assert page.locator("h2").all_text_contents() == titles
        assert page.locator(".plot").count() == page.locator(".plot.js-plotly-plot").count() > 20


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"rows": "5"}, "not a whole Geometry: Expected `int`, got `str` - at `$.rows`"),
        ({"transformed": {"zscore": [{}]}}, "missing required field"),
        ({"result": "Probe"}, "not a whole Probe"),
        ({"result": "Other"}, "not a whole result"),
        ({"format": 2, "result": "Other"}, "format 2, and this release reads up to 1. Upgrade"),
    ],
)
def test_a_saved_result_is_checked_against_the_type_that_it_names(cli, made, write, tmp_path, edit, message):
    saved = json.loads(cli("geometry", made.store.path, "--layers", 1, "--json").out)
    assert (saved["result"], saved["format"]) == ("Geometry", 1)
    result = cli("report", "-o", tmp_path / "a.html", "--results", write("x.json", json.dumps(saved | edit)))
    assert (result.code, message in result.err) == (2, True)
