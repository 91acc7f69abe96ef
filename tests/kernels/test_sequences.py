import numpy as np
import pytest
from hypothesis import given, strategies as st

from layertap_kernels.ragged import count_up_to, first_copies, group_bounds, lengths_of, offsets_of, owners
from layertap_kernels.utf8 import byte_places, contains, gather

NUMBERS = st.lists(st.integers(-5, 30), max_size=40)


@given(st.lists(st.integers(0, 3)))
def test_runs_equal_numpy(lengths):
    lengths = np.array(lengths, int)
    assert owners(lengths).tolist() == np.repeat(np.arange(len(lengths)), lengths).tolist()
    assert lengths_of(offsets_of(lengths)).tolist() == lengths.tolist()
    assert group_bounds(owners(lengths)).tolist() == np.unique(offsets_of(lengths)).tolist()


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="not negative"):
        owners(np.array([3, -1]))


@given(NUMBERS, NUMBERS)
def test_counting_equals_a_binary_search(ordered, values):
    ordered, values = np.sort(np.array(ordered, int)), np.array(values, int)
    assert count_up_to(ordered, values).tolist() == np.searchsorted(ordered, values, "right").tolist()


@given(st.lists(st.lists(st.integers(0, 2), max_size=3)))
def test_first_copies(runs):
    values = np.array([value for run in runs for value in run], int)
    assert first_copies(values, offsets_of(list(map(len, runs)))).tolist() == list(map(runs.index, runs))


@given(st.lists(st.text(), min_size=1), st.randoms())
def test_cutting_utf8_equals_slicing(texts, rng):
    owners = [rng.randrange(len(texts)) for _ in range(10)]
    spans = [sorted(rng.randint(0, len(texts[owner])) for _ in range(2)) for owner in owners]
    data, offsets = np.frombuffer("".join(texts).encode(), np.uint8), offsets_of([len(one.encode()) for one in texts])
    places = byte_places(data, offsets, np.repeat(owners, 2), np.ravel(spans))
    cut, bounds = gather(data, places[::2], places[1::2])
    found = [word.tobytes().decode() for word in np.split(cut, bounds[1:-1])]
    assert found == [texts[owner][start:stop] for owner, (start, stop) in zip(owners, spans, strict=True)]


@given(st.text("a.\u00e9", max_size=8), st.text("a.\u00e9", min_size=1, max_size=3))
def test_contains(text, wanted):
    assert contains(np.frombuffer(text.encode(), np.uint8), wanted) == (wanted in text)
