"""What holds for the charts of every result: their notes, legends, axes, colours and tables of values."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb

import layertap
from layertap.output.axes import Axis, value_limits
from layertap.output.drawing import draw
from layertap.output.notebook import to_html
from layertap.output.sheet import Heatmap, Line, LineChart, Scatter, Sheet, short_names
from layertap.output.styles import PALETTE, legend_of, styles_of
from layertap.output.values import values_table
from layertap.reporting.saved import RESULT_CLASSES, load_result, sheets_of

RELEASED = Path(__file__).parents[1] / "released"
HEIGHTS, INTERVALS = [1, None, 2, 3], [(0.5, 1.5), None, (1.5, 2.5), (2.5, 3.5)]
WITH_GAPS = LineChart(
    "Depth",
    ["0", "0.1", "0.25", "1"],
    [Line("<joined>", HEIGHTS, INTERVALS, bridges_gaps=True), Line("broken", HEIGHTS, INTERVALS)],
    "What it shows.",
    {"floor": 0},
    "depth",
)


def released(name):
    return load_result(RELEASED / f"cb9e66e/results/{name}.json")


def test_every_chart_of_every_kind_of_result_has_a_note_and_a_table(treebank):
    results = [load_result(path) for path in sorted(RELEASED.glob("*/results/*.json"))]
    results += [layertap.search(treebank(), layers=1, **query) for query in ({"row": 0}, {"dim": 0})]
    results.append(layertap.change(treebank(), by="transitive", words="fish,cat", permutations=99, quiet=True))
    results.append(replace(released("finetune"), ablate=("position",)))
    assert set(map(type, results)) == set(RESULT_CLASSES), "Add a result of the new kind to this test."
    sheets = sheets_of(results)
    assert len({sheet.title for sheet in sheets}) == len(sheets)
    for sheet in sheets:
        assert sheet.charts, sheet.title
        for chart in sheet.charts:
            assert (chart.note.endswith("."), len(values_table(chart).rows) > 0) == (True, True), chart.title


def test_measures_are_explained_and_compared_things_are_named():
    comparison = replace(released("compare"), stores=("/a/before", "/a/after"), models=("bert", "bert")).sheet()
    across = comparison.charts[1]
    assert (across.y_label, across.x_label) == ("layer of before", "layer of after")
    assert all("centred kernel alignment" in chart.note for chart in comparison.charts)
    assert any(note.startswith("Tightness is") for note in released("position-embeddings").sheet().tables[0].notes)
    attention = released("attention")
    models = tuple(replace(attention.models[0], model=name) for name in ("org/base", "/runs/tuned"))
    titles = [chart.title for chart in replace(attention, models=models).sheet().charts]
    assert titles[-2:] == ["Patterns, base", "Patterns, tuned"]


@pytest.mark.parametrize(
    ("namings", "expected"),
    [
        ([["org/a", "org/b"], ["x", "y"]], ["a", "b"]),
        ([["org/a", "org/a"], ["/p/x", "/p/y"]], ["x", "y"]),
        ([["one/a", "two/a"], ["x", "x"]], ["one/a", "two/a"]),
        ([["org/a", "org/a"], ["x", "x"]], ["a (1)", "a (2)"]),
    ],
)
def test_short_names_differ(namings, expected):
    assert short_names(*namings) == expected


def test_one_legend_serves_all_panels(drawn, tmp_path):
    charts = [
        LineChart("A", ["0"], [Line("x", [1]), Line("y", [1])], levels={"chance": 0, "majority": 0.5}),
        LineChart("B", ["0"], [Line("y", [1]), Line("z", [1]), Line("x, adjusted", [1], dashed=True, colour=0)]),
        Scatter("C", [(0, 0)], [0], ["dots"], colours=[1]),
    ]
    draw(Sheet("Title", charts=charts), tmp_path / "a.png")
    first, second, _ = drawn[0].values()
    assert first.legend == ["x", "y", "z", "x, adjusted", "dots", "chance", "majority"]
    assert (len(first.axes.figure.legends), [chart.axes.legend_ for chart in drawn[0].values()]) == (1, [None] * 3)
    assert [line.get_color() for line in first.axes.lines[:2]] == [PALETTE[0], PALETTE[2]]
    assert [line.get_color() for line in second.axes.lines] == [PALETTE[2], PALETTE[3], PALETTE[0]]


def test_no_two_entries_of_a_legend_look_alike():
    lines = [Line(f"layer {layer}", [1]) for layer in range(25)]
    legend = legend_of(styles_of([LineChart("A", ["0"], lines, levels={"chance": 0, "majority": 0.5})]))
    assert len({replace(style, name="") for style in legend}) == 27


@pytest.mark.parametrize("level", [0, 0.2, 0.5, 3])
def test_a_reference_line_is_clear_of_the_axis(drawn, tmp_path, level):
    chart = LineChart("A", ["0", "1"], [Line("probe", [0.5, 0.5])], levels={"H(T|word)": level})
    draw(Sheet("Title", charts=[chart]), tmp_path / "a.svg")
    bottom, top = drawn[0]["A"].axes.get_ylim()
    assert (bottom, top) == value_limits(chart)
    assert 0.08 < (level - bottom) / (top - bottom) < 0.92


def test_a_line_may_bridge_its_gaps(drawn, tmp_path):
    draw(Sheet("Title", charts=[WITH_GAPS]), tmp_path / "a.svg")
    chart = drawn[0]["Depth"]
    assert chart.lines[:2] == [[1, 2, 3], HEIGHTS]
    assert chart.axes.lines[0].get_xdata().tolist() == [0, 0.25, 1]
    assert [set(band.get_paths()[0].vertices[:, 0]) for band in chart.axes.collections] == [
        {0, 0.25, 1},
        {0},
        {0.25, 1},
    ]
    assert chart.ticks == ["0", "0.25", "0.5", "0.75", "1"]


@pytest.mark.parametrize(
    ("ticks", "positions", "labels"),
    [
        ("0 1 12", [0, 1, 12], "0 1 12"),
        ("3", [0], "3"),
        ("2 1", [0, 1], "2 1"),
        ("11 12*", [0, 1], "11 12*"),
        ("1 nan inf", [0, 1, 2], "1 nan inf"),
        ("0.33 0.42 0.67", [0.33, 0.42, 0.67], "0.4 0.5 0.6"),
        (" ".join(map(str, range(25))), list(range(25)), " ".join(map(str, range(0, 25, 2)))),
    ],
)
def test_rising_numbers_are_drawn_to_scale(ticks, positions, labels):
    axis = Axis.to_scale(ticks.split())
    assert (axis.positions, [label for _, label in axis.labels]) == (positions, labels.split())


def test_a_table_holds_a_charts_values():
    lines = values_table(WITH_GAPS)
    assert lines.headers == ["depth", "<joined>", "broken"]
    assert lines.rows[:2] == [["0", "1.0000 [0.500, 1.500]", "1.0000 [0.500, 1.500]"], ["0.1", "", "-"]]
    assert "floor: 0.0000" in lines.notes
    heat = values_table(Heatmap("A", [[0.5, None]], "head", ["0", "1"], "layer", ["7"]))
    assert (heat.rows, heat.notes) == ([["7", "0.500", "-"]], ["Down: layer. Across: head."])
    assert values_table(Scatter("A", [(1, 2)], [1], ["a", "b"])).rows == [["b", "1.0000", "2.0000"]]


def test_a_notebook_has_a_charts_note_and_values():
    page = to_html(Sheet("Title", charts=[WITH_GAPS]))
    parts = "<summary>Depth</summary>", "What it shows.", ">&lt;joined&gt;</th>", ">2.0000 [1.500, 2.500]</td>"
    assert [part for part in parts if part not in page] == []


VISIONS = {  # Machado et al. (2009), at full severity, on linear RGB
    "normal": np.eye(3),
    "protanopia": [[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.0520]],
    "deuteranopia": [[0.3673, 0.8606, -0.2280], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]],
    "tritanopia": [[1.2555, -0.0767, -0.1788], [-0.0784, 0.9308, 0.1476], [0.0047, 0.6914, 0.3039]],
}


def cielab(colour, vision):
    rgb = np.array(to_rgb(colour))
    seen = np.clip(vision @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92), 0, 1)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    xyz = to_xyz @ seen / to_xyz.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISIONS)
def test_the_colours_are_far_apart_also_for_colour_blind_readers(vision):
    """The distance is that of CIE 1976, where about 2.3 is just noticeable. The page's white counts as a colour."""
    colours = [cielab(colour, VISIONS[vision]) for colour in (*PALETTE, "white")]
    nearest = min(np.linalg.norm(first - second) for first, second in combinations(colours, 2))
    assert nearest > (25 if vision == "normal" else 17)
