"""The features in a cell such as `Number=Plur|PronType=Int,Rel`. Each is a column too, as in `feats.Number`."""

from collections.abc import Iterable

from layertap_engine.config.names import find_name

FEATURE_COLUMNS = ("feats", "misc", "feat", "pfeat")
"""Those of CoNLL-U, and of CoNLL-2009."""


def split_feature(asked: str, names: Iterable[str]) -> tuple[str, str] | None:
    """The column among the `names` and the feature that `feats.Number` stands for, unless a column is called that."""
    names, (column, _, feature) = list(names), asked.partition(".")
    is_feature = feature.strip() and find_name(column, FEATURE_COLUMNS) and not find_name(asked, names)
    return (name, feature.strip()) if is_feature and (name := find_name(column, names)) else None


def features_of(cell: object) -> dict[str, str]:
    pairs = (item.partition("=") for item in cell.split("|")) if isinstance(cell, str) else ()
    return {name: value for name, equals, value in pairs if equals}


def value_of(cell: object, feature: str) -> str | None:
    features = features_of(cell)
    return features.get(find_name(feature, features) or "")


def has_value(value: str | None, wanted: str) -> bool:
    """A feature can have several values, as in PronType=Int,Rel. It then has each of them."""
    return value is not None and {*wanted.split(",")} <= {*value.split(",")}


def has_features(cell: object, wanted: str) -> bool:
    """Whether a cell has all the features in `wanted`, such as `Number=Plur`. Any other text must be the whole cell."""
    features = features_of(wanted)
    return cell == wanted or (
        bool(features) and all(has_value(value_of(cell, name), one) for name, one in features.items())
    )
