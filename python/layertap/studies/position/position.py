"""`layertap.position`: choose one of the three studies, and run the probe for absolute position."""

from functools import partial

from layertap.analysis.probing.inputs import Featurizer
from layertap.analysis.probing.scores import ZERO_TO_ONE, bootstrap_interval
from layertap.analysis.probing.task import ClassificationProbeTask
from layertap.analysis.probing.train import ProbeSpec, probe_device, train_probes
from layertap.analysis.saving import Saver
from layertap.analysis.splits import plan_splits
from layertap.features.examples import OWN, find_examples
from layertap.flags.shared import StoreOrPath
from layertap.flags.studies import AbsoluteFlags, EmbeddingFlags, PositionFlags, ReorderingFlags
from layertap.stores.store import view_of
from layertap_engine.config.choices import as_list
from layertap_engine.config.declare import Flags, takes
from layertap_engine.system.errors import InputError, require
from .embeddings import compare_tables
from .results import LayerPosition, PositionEmbeddings, PositionProbe, Reordering


@takes(PositionFlags)
def position(flags: PositionFlags) -> PositionProbe | PositionEmbeddings | Reordering:
    """Find where a model keeps word order, in one of three ways.

    Give a `store` to probe its layers for absolute position. Give only a `model`, or several, to compare their position
    embeddings. Give a `reordering` corpus to test how well each layer of one `model` finds a word that has been moved.
    """
    is_torch_model = hasattr(flags.model, "named_modules")  # such a model may be iterable, but it is one model
    flags = flags.but(model=[flags.model] if is_torch_model else as_list(flags.model))
    saver = Saver(flags)
    if flags.store is not None:
        _refuse_unused_flags(flags, AbsoluteFlags, "a STORE")
        return saver.save(probe_positions(flags.store, flags))
    if flags.reordering is not None:
        _refuse_unused_flags(flags, ReorderingFlags, "--reordering")
        require("torch", "--reordering trains networks")
        from .reordering import detect_moves

        return saver.save(detect_moves(flags))
    if not flags.model:
        raise InputError("Give a STORE to probe, each --model whose position embeddings to compare, or --reordering.")
    _refuse_unused_flags(flags, EmbeddingFlags, "--model by itself")
    return saver.save(compare_tables(flags))


def _refuse_unused_flags(flags: PositionFlags, study: type[Flags], chosen_by: str) -> None:
    """Raise if a flag was changed that the chosen `study` does not have."""
    if unused := flags.changed(name for name in flags.declared if name not in study.declared):
        raise InputError(f"With {chosen_by}, position has no use for --{unused[0]}. Leave it out.")


def probe_positions(store: StoreOrPath, flags: AbsoluteFlags) -> PositionProbe:
    """Train a linear probe on each layer, to predict each row's position in the model's input."""
    view = view_of(store, flags.where)
    if len(view.table(["position"])["position"].drop_null().unique()) < 2:
        raise InputError(
            f"The rows of {view.name} all have one position, so there is nothing to learn. "
            "Use a store of words or tokens, without --ablate context."
        )
    view.require_vectors()
    device = probe_device(flags.device, linear=True)
    featurizer = Featurizer(flags.but(sites=flags.sites or "all"))
    spaces = featurizer.spaces([view])
    examples = find_examples(view, "word", f"{OWN}position", None, ())
    plan = plan_splits({"train": view}, {"train": examples}, flags.seed, flags.folds)
    task = ClassificationProbeTask(plan, "position")

    probes = []
    for space in spaces:
        make_inputs = partial(featurizer.vectors, space.site, space.layers)
        probes.append(ProbeSpec(f"layer {space.name}", task, make_inputs, task.labels, flags.seed))
    outcomes = train_probes(probes, flags, device)

    layers = []
    for space, probe in zip(spaces, probes, strict=True):
        predictions = outcomes[probe].predictions
        interval = bootstrap_interval(predictions.correct, plan.test_groups, flags.seed, ZERO_TO_ONE)
        mutual_information = task.test_entropy - predictions.cross_entropy
        layers.append(LayerPosition(space.layer, predictions.accuracy, interval, mutual_information, space.site))
    return PositionProbe(
        store=view.name,
        model=view.model.name,
        ablate=view.options.ablate,
        seed=flags.seed,
        examples=plan.sizes,
        positions=len(task.classes),
        chance=1 / len(task.classes),
        majority=task.majority_accuracy,
        layers=tuple(layers),
        folds=len(plan.folds),
    )
