"""Probe a store for each row's place in the model's input."""

from collections.abc import Hashable
from functools import partial

from layertap.analysis.folds import make_design
from layertap.analysis.probing.bits import SHARE, interval
from layertap.analysis.probing.featurizer import Featurizer
from layertap.analysis.probing.fits import Fit, Run, probe_device, train_fits
from layertap.analysis.probing.task import ProbeTask
from layertap.features.examples import OWN, find_examples
from layertap.flags.shared import StoreOrPath
from layertap.flags.studies import AbsoluteFlags
from layertap.stores.store import view_of
from layertap_engine.system.errors import InputError
from .results import LayerPosition, PositionProbe


def probe_positions(store: StoreOrPath, flags: AbsoluteFlags) -> PositionProbe:
    view = view_of(store, flags.where)
    if len(view.table(["position"])["position"].drop_null().unique()) < 2:
        raise InputError(
            f"The rows of {view.name} all have one position, so there is nothing to learn. "
            "Use a store of words or tokens, without --ablate context."
        )
    view.require_vectors()
    featurizer, device = Featurizer(flags.but(sites=flags.sites or "all")), probe_device(flags.device, linear=True)
    spaces, examples = featurizer.spaces([view]), find_examples(view, "word", f"{OWN}position", None, ())
    task = ProbeTask(design := make_design({"train": view}, {"train": examples}, flags.seed, flags.folds), "position")
    fits: dict[Hashable, Fit] = {
        space: Fit(f"layer {space.name}", partial(featurizer.vectors, space.site, space.layers), task.labels)
        for space in spaces
    }
    layers = []
    for space, outcome in zip(
        spaces, train_fits([Run(fits, task, flags.seed)], flags, device)[0].values(), strict=True
    ):
        correct, mi = outcome.scores.correct, task.h_t_test - float(outcome.scores.bits.mean())
        spread = interval(correct, design.tested_records, flags.seed, SHARE)
        layers.append(LayerPosition(space.layer, float(correct.mean()), spread, mi, space.site))
    return PositionProbe(
        store=view.name,
        model=view.model.name,
        ablate=view.options.ablate,
        seed=flags.seed,
        examples=design.sizes,
        positions=len(task.classes),
        chance=1 / len(task.classes),
        majority=task.majority,
        layers=tuple(layers),
        folds=len(design.folds),
    )
