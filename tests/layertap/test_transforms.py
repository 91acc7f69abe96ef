import numpy as np
import pytest

import layertap
from reference import save_tiny_bert

TRANSFORMS = ["center", "abtt:2", "whiten:9", "drop-rogue:2"]


def by_numpy(transform, train, values):
    train, values = train.astype(float), values.astype(float)
    centred = values - train.mean(axis=0)
    _, singular, axes = np.linalg.svd(train - train.mean(axis=0), full_matrices=False)
    if transform == "abtt:2":
        return centred - centred @ axes[:2].T @ axes[:2]
    if transform == "whiten:9":
        return centred @ axes[:9].T / (singular[:9] / np.sqrt(len(train))) @ axes[:9]
    if transform == "drop-rogue:2":
        units = train / np.linalg.norm(train, axis=1, keepdims=True)
        values[:, np.argsort(units.sum(axis=0) ** 2 - (units**2).sum(axis=0))[-2:]] = 0
        return values
    return centred


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_streamed_fit_on_another_store_equals_numpy(treebank, transform):
    train, test = treebank(), treebank(40, 1)
    expected = by_numpy(transform, train.vectors(2)[train.valid], test.vectors(2)) * test.valid[:, None]
    np.testing.assert_allclose(test.vectors(2, transform=transform, fit_on=train), expected, atol=2e-3)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_features_and_exports_are_made_of_the_same_vectors(treebank, transform, tmp_path):
    store = treebank()
    one, three = (store.vectors(layer, transform=transform) for layer in (1, 3))
    arcs = store.features([3, 1], kind="arc", weights=[2, -1], transform=transform)
    rows = arcs.row_numbers
    heads = rows - np.asarray(store.rows["index"])[rows] + np.asarray(store.rows["head"])[rows] - 1
    np.testing.assert_allclose(arcs.X, np.hstack([(2 * three - one)[side] for side in (rows, heads)]), atol=1e-4)
    layertap.convert(store, tmp_path / "a.npz", to="npz", layers=3, transform=transform, quiet=True)
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["layer_3"], three, atol=1e-4)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_whitening_leaves_out_the_direction_that_layer_norm_empties(treebank, precision):
    store = treebank(precision=precision)
    variances = np.linalg.eigvalsh(np.cov(store.vectors(2, transform="whiten")[store.valid].T, bias=True))
    np.testing.assert_allclose(variances, [0] + [1] * 31, atol=1e-3)


def test_a_probe_fits_its_transform_on_the_training_split(treebank):
    train, dev, test = treebank(), treebank(40, 1), treebank(40, 2)
    options = {"train": train, "dev": dev, "test": test, "target": "upos", "layers": 2, "quiet": True}
    own, named = (layertap.probe(**options, transform="whiten:4", fit_on=fit_on) for fit_on in (None, train))
    assert own.layers[0].h_t_given_r == pytest.approx(named.layers[0].h_t_given_r, abs=1e-3)
    assert own.layers[0].h_t_given_r > layertap.probe(**options).layers[0].h_t_given_r


@pytest.mark.parametrize(
    ("transform", "message"),
    [("pca", "Choose from"), ("abtt:0", "Choose from"), ("zscore:2", "Choose from"), ("abtt:32", "at most 31")],
)
def test_a_bad_transform_is_refused(cli, treebank, transform, message):
    result = cli("stats", treebank().path, "--transform", transform)
    assert (result.code, message in result.err) == (2, True)


@pytest.fixture(scope="module")
def faint(tmp_path_factory):
    """Its last layer has a dimension of about 1e-7, and one that barely varies around 100."""

    def edit(model):
        norm = model.encoder.layer[-1].output.LayerNorm
        norm.weight[0], norm.bias[0], norm.weight[1], norm.bias[1] = 1e-8, 9e-8, 0.2, 100

    return save_tiny_bert(tmp_path_factory.mktemp("faint"), edit=edit)


def test_transforms_are_right_for_the_values_as_stored(treebank, faint):
    store = treebank(model=faint)
    scores, centred = (store.vectors(3, transform=name).astype(float) for name in ("zscore", "center"))
    np.testing.assert_allclose([scores.mean(axis=0), scores.std(axis=0) - 1], 0, atol=1e-4)
    np.testing.assert_allclose(centred.mean(axis=0) / centred.std(axis=0), 0, atol=1e-4)


@pytest.mark.parametrize("options", [{"no_vectors": True}, {"dtype": "float32"}])
def test_statistics_of_unrounded_values_leave_out_what_is_mostly_rounding(treebank, faint, options):
    scores = treebank(model=faint).vectors(3, transform="zscore", fit_on=treebank(model=faint, **options))
    np.testing.assert_allclose(scores.std(axis=0), [0, 0, *[1] * 30], atol=1e-2)


def test_statistics_of_another_unit_are_refused(treebank):
    with pytest.raises(layertap.InputError, match=r"--unit \(sentence and word\)"):
        treebank().vectors(2, transform="zscore", fit_on=treebank(unit="sentence"))
