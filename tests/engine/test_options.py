import numpy as np
import pytest

from layertap_engine.config.layers import format_layers, parse_layers
from layertap_engine.system.errors import InputError


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("all", "0-12"),
        ("12, 0,6,6", "0,6,12"),
        ("9-12", "9-12"),
        ("-1", "12"),
        ("-4--1,0", "0,9-12"),
        (-13, "0"),
        (np.array([2, 1]), "1-2"),
        (range(0, 5, 2), "0,2,4"),
    ],
)
def test_layers(layers, expected):
    assert format_layers(parse_layers(layers, 12)) == expected


@pytest.mark.parametrize("layers", ["13", "-14", "0-13", "5-2", "", "1,,2", "last", "1.5", [], [1.5], None])
def test_bad_layers(layers):
    with pytest.raises(InputError, match="--layers"):
        parse_layers(layers, 12)
