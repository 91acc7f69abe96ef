import numpy as np

import layertap


def test_a_data_frame(treebank):
    nouns = treebank().select(upos="NOUN")
    frame = nouns.to_pandas(layers="-1,1")
    assert list(frame.columns) == [*nouns.rows.column_names, "layer_3", "layer_1"]
    np.testing.assert_array_equal(np.stack(frame["layer_3"]), nouns.vectors(3))
    assert nouns.to_pandas()["text"].tolist() == nouns.rows["text"].to_pylist()


def test_a_store_shows_its_first_rows_as_text(bert, tmp_path):
    corpus = [{"words": ["<script>", "$x$", *"abcdefg"]}]
    page = layertap.extract(corpus, tmp_path / "s", model=bert)._repr_html_()
    assert ("&lt;script&gt;" in page, "<script>" in page, "$x$" in page, "and 4 more" in page) == (
        True,
        False,
        False,
        True,
    )
    assert "9 word rows" in layertap.extract(corpus, tmp_path / "planned", model=bert, plan=True)._repr_html_()


def test_results_are_short(treebank):
    store = treebank()
    stats, probe = layertap.stats(store), layertap.probe(store, target="upos", layers=1)
    for result in (stats, probe, layertap.info(store), layertap.geometry(store), layertap.senses(store, word="fish")):
        shown = result._repr_mimebundle_()
        assert shown["text/plain"].startswith(result.sheet().title)
        assert len(shown["text/plain"]) < 4000
    assert f">{stats.layers[2].anisotropy:.4f}</td>" in stats._repr_mimebundle_()["text/html"]
    assert f"{probe.layers[0].accuracy:.4f}" in probe._repr_mimebundle_()["text/plain"]


def test_long_tables_are_cut_and_text_stays_text():
    hits = tuple(layertap.Hit(row, 0, "<b>", "\x1b[2J $x$ [<b>] " + "long " * 40, 0.5) for row in range(100))
    result = layertap.Search("model", "<i>", None, tuple(layertap.LayerSearch(n, "layer", hits) for n in range(25)))
    text, page = (result._repr_mimebundle_()[kind] for kind in ("text/plain", "text/html"))
    assert (text.count("[<b>]"), page.count("[&lt;b&gt;]")) == (12 * 30, 12 * 30)
    for shown in (text, page):
        assert ("70 more rows" in shown, "13 more tables" in shown, "\x1b" in shown) == (True, True, False)
    assert ("<i>" in page, "$x$" in page) == (False, False)
