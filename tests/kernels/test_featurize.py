import numpy as np
import pytest

from layertap_kernels.featurize import FeatureRecipe, featurize
from layertap_kernels.moments import Moments


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(("sides", "join"), [(1, "concat"), (2, "concat"), (2, "difference"), (2, "product")])
def test_equals_numpy(dtype, summed, sides, join):
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((sides, 3, 20, 37)).astype(dtype)
    sources.flags.writeable = False
    rows, places = rng.integers(20, size=(50, sides)), rng.permutation(50)
    shift, scale = rng.standard_normal((2, 3, 37), np.float32)
    terms = [(sources[side][:, rows[:, side]] - shift[:, None]) * scale[:, None] for side in range(sides)]
    vectors = [own.sum(axis=0) if summed else np.hstack(own) for own in terms]
    expected = {"concat": np.hstack(vectors), "difference": vectors[0] - vectors[-1], "product": np.prod(vectors, 0)}[
        join
    ]
    recipe, out = FeatureRecipe(shift, scale, summed, join), np.empty_like(expected)
    featurize(sources, rows, recipe, out, places)
    np.testing.assert_allclose(out[places], expected, atol=1e-5)

    featurize(sources, rows, recipe.standardising(Moments.of(expected.astype(np.float32))), out, places)
    np.testing.assert_allclose(out[places], (expected - expected.mean(axis=0)) / expected.std(axis=0), atol=1e-4)


@pytest.mark.parametrize(("row", "place", "step"), [(4, 0, 1), (-1, 0, 1), (0, 1, 1), (0, 0, 2)])
def test_nothing_outside_the_arrays_is_touched(row, place, step):
    layer, ones = np.zeros((4, 8 * step), np.float32)[:, ::step], np.ones((1, 8), np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        featurize([[layer]], np.array([[row]]), FeatureRecipe(ones, ones), ones.copy(), np.array([place]))
