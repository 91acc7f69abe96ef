"""Probe a store for each row's place in the model's input."""

from typing import Any, cast

from layertap.ordering.results import LayerPosition, PositionProbe
from layertap.probing.probe import probe
from layertap.probing.results import Probe
from layertap.store import Store
from layertap.view import View
from layertap_engine.errors import InputError


def probe_positions(view: View, **keywords: Any) -> PositionProbe:
    """The keywords are those of `probe`."""
    if len(view.table(["position"])["position"].drop_null().unique()) < 2:
        raise InputError(
            f"The rows of {view.name} all have one position, so there is nothing to learn. "
            "Use a store of words or tokens, without --ablate context."
        )
    result = cast(Probe, probe(Store(view), target="position", **keywords))
    return PositionProbe(
        store=view.name,
        model=result.model,
        ablate=view.options.ablate,
        seed=result.seed,
        examples=result.examples,
        positions=result.classes,
        chance=1 / result.classes,
        majority=result.majority,
        layers=tuple(
            LayerPosition(one.layer, one.accuracy, one.accuracy_interval, one.mi, one.site) for one in result.layers
        ),
    )
