import datetime
import errno
import io
import json
import random
import string
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist, cosine, jensenshannon

import layertap
from layertap.analysis.distances import Distances, mean_over_pairs
from layertap.features.gather import Gatherer
from layertap.reporting.saved import load_result
from layertap.studies.change.significance import permutation_test
from layertap_kernels.cosines import unit_rows

FILLERS = string.ascii_lowercase + string.digits
"""Each of these is a word of the tiny model."""


def change(store, by="year", **flags):
    return layertap.change(store, by=by, **{"permutations": 999, "quiet": True} | flags)


def by_word(result):
    return {one.word: one for one in result.words}


def fillers(chance, count):
    return chance.choices(FILLERS, k=count)


@pytest.fixture(scope="module")
def corpus():
    """Mouse moves from the start of its sentence to the end in 2000. The cat stays, and the otter is rare."""
    chance, records = random.Random(0), []
    for number in range(300):
        year = chance.choices([999, 1500, 2000], [1, 2, 3])[0]
        words = fillers(chance, 12)
        words[chance.randrange(2, 10)] = "cat"
        words[-1 if year == 2000 else 0] = chance.choice(["mouse", "Mouse"])
        if number < 6:
            words[1] = "otter"
        records.append({"text": " ".join(words), "year": year, "day": f"{1990 + number // 10}-0{1 + number % 9}-15"})
    return records


@pytest.fixture(scope="module")
def dated(corpus, bert, tmp_path_factory):
    return layertap.extract(corpus, tmp_path_factory.mktemp("dated") / "a", model=bert, part_rows=900, quiet=True)


@pytest.fixture(scope="module")
def encode(bert):
    return layertap.Encoder(bert, layers=3).encode


# The measures


@pytest.mark.parametrize("word", ["Mouse", "a"])
def test_each_measure_equals_scipy(dated, word):
    """The mouse occurs once in a record, and "a" sometimes twice. Every record counts the same."""
    (found,) = change(dated, words=word, match="exact", layers=2).words
    periods = []
    for year in (999, 1500, 2000):
        own = dated.select(text=word, year=year)
        records = np.asarray(own.rows["record"])
        periods.append([own.vectors(2)[records == record] for record in np.unique(records)])

    def distance(pairs):
        return np.mean([cdist(one, other, "cosine").mean() for one, other in pairs])

    within = [distance(combinations(texts, 2)) for texts in periods]
    means = [np.mean([unit_rows(text).mean(axis=0) for text in texts], axis=0) for texts in periods]
    pairs = list(combinations(range(3), 2))
    between = [distance((one, other) for one in periods[a] for other in periods[b]) for a, b in pairs]
    scores = [apd - (within[a] + within[b]) / 2 for apd, (a, b) in zip(between, pairs, strict=True)]
    shares = [period.shares for period in found.periods]
    expected = {
        "score": np.mean(scores),
        "apd": np.mean(between),
        "means": np.mean([cosine(means[a], means[b]) for a, b in pairs]),
        "jsd": np.mean([jensenshannon(shares[a], shares[b], 2) ** 2 for a, b in pairs]),
    }
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, abs=1e-6)
    assert [period.spread for period in found.periods] == pytest.approx(within, abs=1e-6)
    assert [period.from_first for period in found.periods] == pytest.approx([0, *scores[:2]], abs=1e-6)
    assert [(period.texts, period.count) for period in found.periods] == [
        (len(texts), sum(map(len, texts))) for texts in periods
    ]


def test_a_planted_change_ranks_first(dated):
    result = change(dated, layers=0, permutations=None)
    first, *others = result.words
    assert (first.word.lower(), first.p, result.periods) == ("mouse", 1 / 10_001, ("999", "1500", "2000"))
    assert [period.shares for period in first.periods] in ([(1, 0), (1, 0), (0, 1)], [(0, 1), (0, 1), (1, 0)])
    assert first.jsd == pytest.approx(2 / 3)
    assert first.score > 10 * max(one.score for one in others)
    assert by_word(result)["cat"].apd > by_word(result)["cat"].score + 0.1
    assert [one.score for one in others] == sorted((one.score for one in others), reverse=True)
    assert [one.q for one in result.words] == pytest.approx(stats.false_discovery_control([w.p for w in result.words]))


@pytest.mark.parametrize("sizes", [(3, 3), (4, 200), (100, 100), (3, 10, 50)])
@pytest.mark.parametrize("step", [0, 0.5])
def test_the_score_does_not_depend_on_the_sizes_of_the_periods(sizes, step):
    rng, periods = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    means, spreads = step * np.eye(16)[periods], 0.1 * (1 + periods[:, None])
    draws = [(means + spreads * rng.normal(size=means.shape)).astype("f") for _ in range(400)]
    scores = [mean_over_pairs(Distances.of(texts, periods).scores) for texts in draws]
    assert np.mean(scores) == pytest.approx(step**2, abs=3.5 * stats.sem(scores))


def test_senses_gives_the_same_score(dated):
    (layer,) = layertap.senses(dated, word="a", by="year", layers=3, method="linkage", quiet=True).layers
    (word,) = change(dated, words="a").words
    assert [one.score for one in layer.changes[:2]] == pytest.approx([one.from_first for one in word.periods[1:]])


def test_senses_has_no_score_for_a_group_of_one_text(encode):
    texts = {"a mouse": 1, "b mouse mouse": 2, "c mouse": 1, "mouse d": 3, "mouse e": 3}
    store = encode([{"text": text, "year": year} for text, year in texts.items()])
    (layer,) = layertap.senses(store, word="mouse", by="year", method="linkage", quiet=True).layers
    assert [one.score is None for one in layer.changes] == [True, False, True]


# The test


def test_p_equals_scipys_exact_test():
    rng, periods = np.random.default_rng(0), np.repeat([0, 1], 5)
    texts = unit_rows(rng.normal(size=(10, 4)) + 1.2 * periods[:, None])

    def score(first, second):
        return Distances.of(texts[np.append(first, second)], periods).scores[0, 1]

    exact = stats.permutation_test(np.arange(10).reshape(2, 5), score, alternative="greater")
    found = [permutation_test(texts, periods, 20_000, rng, lambda _: None) for _ in range(20)]
    assert np.mean([one.p for one in found]) == pytest.approx(exact.pvalue, rel=0.08)
    assert 0.03 < np.mean(exact.null_distribution > np.median([one.chance for one in found])) < 0.07


@pytest.mark.parametrize("sizes", [(15, 15), (6, 50), (5, 10, 20)])
def test_p_is_uniform_without_a_change(sizes):
    rng, periods = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    draws = [unit_rows(3 + rng.normal(size=(len(periods), 8))) for _ in range(1000)]
    p = np.array([permutation_test(texts, periods, 999, rng, lambda _: None).p for texts in draws])
    assert stats.kstest(p, "uniform").pvalue > 0.01
    assert 0.03 < np.mean(p <= 0.05) < 0.07


def p_values(store, column, **flags):
    """Give each value of a column a random period, ten times over, and return all the p-values."""
    values = np.asarray(store.records[column])[np.asarray(store.rows["record"])]
    years = [np.random.default_rng(seed).choice(2, values.max() + 1, p=[0.35, 0.65])[values] for seed in range(10)]
    results = [change(store.with_labels(year=year), min_count=4, permutations=199, **flags) for year in years]
    return np.array([word.p for result in results for word in result.words])


def test_p_is_uniform_when_occurrences_cluster_in_records_and_records_have_copies(encode):
    chance = random.Random(0)
    texts = [" ".join(word for word in fillers(chance, 7) for _ in range(chance.randint(1, 6))) for _ in range(200)]
    records = [{"text": text, "own": number} for number, text in enumerate(texts) for _ in range(1 + 5 * (number % 3))]
    p = p_values(encode(records), "own")
    assert len(p) > 300
    assert stats.kstest(p, "uniform").pvalue > 0.01


def test_records_of_one_article_need_group_by(encode):
    chance = random.Random(0)
    openings = [fillers(chance, 8) for _ in range(150)]
    records = [
        {"text": " ".join([*opening, ending]), "article": number}
        for number, opening in enumerate(openings)
        for ending in ("yes", "well", "fed", "in")
    ]
    store, words = encode(records), list(FILLERS)
    assert np.mean(p_values(store, "article", words=words) <= 0.05) > 0.5
    assert stats.kstest(p_values(store, "article", words=words, group_by="article"), "uniform").pvalue > 0.01


def test_a_corpus_that_is_in_both_periods_has_not_changed(corpus, encode):
    store = encode([{"text": record["text"], "year": year} for record in corpus for year in (1, 2)])
    (word,) = change(store, words="mouse").words
    texts = [period.texts for period in word.periods]
    assert (sum(texts), min(texts) > 120, word.p > 0.05) == (300, True, True)
    assert [period.count for period in word.periods] == [300, 300]


def test_a_record_in_two_periods_counts_in_one(treebank):
    store = treebank()
    (word,) = change(store, by="upos", words="fish").words
    texts = np.asarray(store.records["text"])[np.asarray(store.select(text="fish").rows["record"])]
    assert sum(period.texts for period in word.periods) == len(set(texts)) < len(texts)


def test_identical_vectors_have_not_changed(bert):
    records = [{"text": f"mouse {word}", "year": number % 2} for number, word in enumerate(FILLERS)]
    (word,) = change(layertap.Encoder(bert, layers=0).encode(records), words="mouse").words
    assert (word.score, word.jsd, word.p) == pytest.approx((0, 0, 1), abs=1e-6)


def test_too_few_permutations_for_so_many_words_are_named(dated, caplog):
    assert change(dated, permutations=99).words[0].q > 0.05
    assert "No permutation reached the score of" in caplog.text


# A shift of the whole corpus


def test_a_shift_of_the_whole_corpus_is_reported_and_can_be_removed(dated, monkeypatch, caplog):
    plain = change(dated, min_count=5)
    assert not plain.baseline.is_shifted
    is_late = np.asarray(dated.records["year"])[np.asarray(dated.rows["record"])] == 2000
    shift, read = 0.4 * unit_rows(np.random.default_rng(0).normal(size=(1, dated.width))), Gatherer.vectors
    monkeypatch.setattr(
        Gatherer, "vectors", lambda self, rows: unit_rows(read(self, rows)) + is_late[rows, None] * shift
    )

    shifted = change(dated, words="cat,mouse")
    assert shifted.baseline.significant > 30
    assert by_word(shifted)["cat"].p < 0.01
    assert "may differ as a whole" in caplog.text
    removed = change(dated, words="cat,mouse", remove_shift=True)
    assert not removed.baseline.is_shifted
    assert abs(by_word(removed)["cat"].score) < by_word(shifted)["cat"].score / 10
    assert removed.words[0].score == pytest.approx(plain.words[0].score, rel=0.25)


def test_a_store_of_a_few_words_has_no_baseline(corpus, dated, bert, tmp_path):
    store = layertap.extract(corpus, tmp_path / "a", model=bert, words="mouse,cat", quiet=True)
    result = change(store)
    assert result.baseline is None
    whole = change(dated, words="mouse,cat")
    assert [one.score for one in result.words] == pytest.approx([one.score for one in whole.words], abs=1e-4)
    with pytest.raises(layertap.InputError, match="--remove-shift needs 20 words"):
        change(store, remove_shift=True)


# Periods, words and layers


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ({"bin": 20}, {"1980-1999": 100, "2000-2019": 200}),
        ({"cuts": [1995, "2010"]}, {"before 1995": 50, "1995 until 2010": 150, "from 2010": 100}),
        ({"cuts": "1999-09-15"}, {"before 1999-09-15": 99, "from 1999-09-15": 201}),
    ],
)
def test_dates_are_merged_into_periods(dated, flags, counts):
    days = np.asarray(dated.records["day"])[np.asarray(dated.rows["record"])]
    as_times = dated.with_labels(time=[datetime.datetime.fromisoformat(day) for day in days])
    for store, by in ((dated, "day"), (as_times, "time")):
        (word,) = change(store, by, words="cat", **flags).words
        assert {period.name: period.count for period in word.periods} == counts


def test_a_word_is_measured_only_where_it_is_common_enough(dated, corpus, caplog):
    early = sum(record["year"] == 999 for record in corpus)
    result = change(dated, words="cat,otter,zebra", min_count=early + 1)
    assert [[period.name for period in word.periods] for word in result.words] == [["1500", "2000"]]
    assert (result.skipped, "Leaving out otter, zebra" in caplog.text) == (("otter", "zebra"), True)
    assert result.words == change(dated, words="cat", where=["year=1500", "year=2000"]).words


def test_rows_without_a_period_are_left_out(dated, caplog):
    store = dated.with_labels(era=np.array([1, 2, np.nan])[np.asarray(dated.rows["record"]) % 3])
    assert [period.count for period in change(store, "era", words="cat").words[0].periods] == [100, 100]
    assert "Leaving out 1,200 rows with no era" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"bin": 10}, {"cuts": "1950"}], ids=str)
def test_na_among_years_is_not_a_period(dated, flags, caplog):
    thirds = np.asarray(dated.rows["record"]) % 3
    spelt, null = (dated.with_labels(era=np.array(["1900", "2000", last])[thirds]) for last in ("NA", ""))
    assert change(spelt, "era", words="cat", **flags).words == change(null, "era", words="cat", **flags).words
    assert caplog.text.count("Leaving out 1,200 rows with no era") == 2


def test_senses_leaves_out_na_as_change_does(dated):
    eras = np.array(["999", "2000", "NA"])[np.asarray(dated.rows["record"]) % 3]
    store = dated.with_labels(era=eras)
    (layer,) = layertap.senses(store, word="cat", by="era", method="linkage", layers=3).layers
    scores = {frozenset([one.first, one.second]): one.score for one in layer.changes}
    assert [group.name for group in layer.groups] == ["999", "2000"]
    assert scores[frozenset(["999", "2000"])] == pytest.approx(
        change(store, "era", words="cat").words[0].score, abs=1e-6
    )


def test_na_among_names_is_a_period_with_a_warning(dated, caplog):
    store = dated.with_labels(region=np.array(["EU", "NA"])[np.asarray(dated.rows["record"]) % 2])
    assert change(store, "region", words="cat").periods == ("EU", "NA")
    assert '"NA" counts as a value of region' in caplog.text


def test_match_decides_which_spellings_are_one_word(dated):
    counts = {
        match: [
            sum(one.count for one in word.periods) for word in change(dated, words="mouse,Mouse", match=match).words
        ]
        for match in ("exact", "casefold")
    }
    assert (len(counts["exact"]), sum(counts["exact"]), counts["casefold"]) == (2, 300, [300])


def test_several_layers_are_each_scored_and_the_highest_ranks(dated):
    (word,) = change(dated, words="cat", layers="3,1").words
    alone = [change(dated, words="cat", **layers).words[0].score for layers in ({"layers": 1}, {})]
    assert (list(word.by_layer), word.score) == (alone, alone[-1])
    assert change(dated, words="cat", layers="2-3", combine="sum").layers == ("sum(2-3)",)


# Scale


def test_results_depend_on_neither_threads_nor_memory_nor_other_words(dated, monkeypatch):
    flags = {"sample": 12, "min_count": 5}
    expected = change(dated, threads=1, **flags)
    assert max(period.texts for word in expected.words for period in word.periods) == 12
    monkeypatch.setattr("layertap.studies.change.by_word._MEMORY_BYTES", 0)
    monkeypatch.setattr("layertap.analysis.spaces.BLOCK_VALUES", 1)
    monkeypatch.setattr("layertap.analysis.usages._MIN_PENDING", 0)
    assert change(dated, threads=3, **flags) == expected
    (alone,) = change(dated, words="cat", **flags).words
    assert (alone.score, alone.p) == (by_word(expected)["cat"].score, by_word(expected)["cat"].p)
    assert change(dated, words="cat", seed=1, **flags).words[0].score != alone.score


def test_the_vectors_are_read_in_one_pass(dated, monkeypatch):
    read, asked = Gatherer.vectors, []
    monkeypatch.setattr("layertap.analysis.spaces.BLOCK_VALUES", 1)
    monkeypatch.setattr(Gatherer, "vectors", lambda self, rows: asked.append(np.sort(rows)) or read(self, rows))
    change(dated, min_count=5, remove_shift=True)
    assert len(asked) > 2
    assert (np.diff(np.concatenate(asked)) > 0).all()


def test_a_full_disk_names_its_remedy(dated, monkeypatch):
    class Full(io.RawIOBase):
        def seek(self, offset):
            return offset

        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("layertap.studies.change.by_word._MEMORY_BYTES", 0)
    monkeypatch.setattr("tempfile.TemporaryFile", Full)
    with pytest.raises(layertap.LayertapError, match=r"No space left on device\. Set TMPDIR"):
        change(dated)


# The command


def test_the_command_prints_saves_and_draws(dated, cli, drawn, tmp_path):
    command = "change", dated.path, "--by", "year", "--layers", "0,3", "--words", "cat,mouse,a", "--top", 2
    printed = json.loads(cli(*command, "--json", "-o", tmp_path / "a.json", "--plot", tmp_path / "a.png").out)
    result = load_result(str(tmp_path / "a.json"))
    assert [(one["word"], one["score"], one["p"]) for one in printed["words"]] == [
        (one.word, one.score, one.p) for one in result.words
    ]
    assert f"{result.words[0].score:.4f}" in cli(*command).out
    ranking, periods, layers = drawn[-1].values()
    assert ranking.ticks == [one.word for one in result.words[:2]]
    assert ranking.lines[0] == [one.score for one in result.words[:2]]
    assert periods.lines[0] == [one.from_first for one in result.words[0].periods]
    assert layers.lines[0] == list(result.words[0].by_layer)
    assert all(chart.note for chart in result.sheet().charts)
    page = layertap.report(None, tmp_path / "a.html", results=[tmp_path / "a.json"], quiet=True)
    assert "Change of meaning by year" in page.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by decade", "Choose a --by from"),
        ("--by year --group-by author", "Choose a --group-by from"),
        ("--by year --where year=999", 'one period, "999"'),
        ("--by year --where year=5", "has no year for any of these rows"),
        ("--by year --cuts 5", "Check --cuts"),
        ("--by day", "Merge years or dates with --bin"),
        ("--by text --bin 10", "--bin needs numbers or dates"),
        ("--by year --cuts 2000,1500", "Give rising numbers or dates"),
        ("--by year --cuts soon", "Give rising numbers or dates"),
        ("--by year --cuts 1500 --bin 10", "Give one of them"),
        ("--by year --words catt", "Did you mean cat"),
        ("--by year --words otter", "none of otter does. Lower --min-count"),
        ("--by year --min-count 9999", "none does. Lower --min-count"),
        ("--by year --group-by year", "20 values of year"),
        ("--by year --min-count 1", "--min-count"),
        ("--by year --sample 3", "less than --min-count 20"),
        ("--by year --match lemma", "no lemma column"),
    ],
)
def test_a_mistake_names_its_remedy(dated, cli, flags, message):
    result = cli("change", dated.path, *flags.split())
    assert (result.code, message in result.err) == (2, True), result.err


def test_a_store_of_sentences_is_refused(corpus, bert):
    with pytest.raises(layertap.InputError, match="a row for each sentence"):
        change(layertap.Encoder(bert, unit="sentence").encode(corpus[:3]))
