"""`probe --directions`: find the direction in each layer along which a two-class or numeric target grows."""

from collections.abc import Mapping

import numpy as np

from layertap.analysis.probing.task import ClassificationProbeTask, ProbeTask
from layertap.analysis.probing.train import Outcome, ProbeSpec
from layertap.analysis.spaces import Space
from layertap.features.gather import Gatherer, blocks, recipe_for
from layertap.flags.studies import ProbeFlags
from layertap.output.files import check_output, writing
from layertap_engine.models.directions import serialised
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Doubles
from .labels import LabelStudy


def check_directions(flags: ProbeFlags, studies: list[LabelStudy]) -> Location | None:
    """Return the path of `--directions`, having checked that the probe has one direction in each layer."""
    if not flags.directions:
        if flags.changed(["direction"]):
            raise InputError("--direction says which directions to save. Name their file with --directions.")
        return None
    if len(studies) > 1 or studies[0].task.labels.ndim > 1:
        raise InputError("--directions holds those of one target and one seed. Leave it out, or run them one by one.")
    if flags.covariates:
        raise InputError("--directions are those of the vectors alone. Leave out --covariates.")
    (study,) = studies
    task, options = study.task, study.task.plan.given[0].view.options
    is_hidden_state = all(space.site == "layer" for space in study.layer_probes) and options.pool != "endpoints"
    if flags.transform or flags.combine or not is_hidden_state or options.recipe or task.text_ids.shape[1] > 1:
        raise InputError(
            "--directions lie in the hidden states as the model has them. Probe single rows of plain layers: without "
            "--transform, --combine, --sites, pairs or arcs, in a store without a recipe or --pool endpoints."
        )
    if isinstance(task, ClassificationProbeTask) and len(task.classes) > 2:
        raise InputError(
            f"--directions needs two classes or numbers, and {task.target} has {len(task.classes):,} classes. "
            "Keep two of them with --where or --exclude."
        )
    return check_output(flags.directions, "--directions", (".safetensors",), overwrite=flags.overwrite)


def save_directions(path: Location, study: LabelStudy, outcomes: Mapping[ProbeSpec, Outcome], kind: str) -> None:
    """Save each layer's direction. A probe's is as long as the difference of the means is, measured along it."""
    task, directions = study.task, {}
    ends = task.classes.to_pylist() if isinstance(task, ClassificationProbeTask) else ["lower", "higher"]
    sign = -1 if _are_falling_numbers(ends) else 1
    ends = ends[::sign]
    for space, probe in study.layer_probes.items():
        direction = _difference_of_means(task, space)
        if kind == "probe":
            weights = outcomes[probe].weights
            weights = np.zeros_like(direction) if weights is None else weights
            direction = weights * abs(weights @ direction) / ((weights @ weights) or 1)
        if direction.any():
            directions[space.layers[0]] = sign * direction.astype(np.float32)
        else:
            log.warning("Layer %s does not vary with %s, so it gets no direction.", space.name, task.target)
    notes = {"model": task.plan.given[0].view.model.name, "target": task.target, "from": ends[0], "to": ends[1]}
    with writing(path) as draft:
        draft.write_bytes(serialised(directions, notes | {"direction": kind}))
    log.info("The directions in %s point from %s to %s %s.", path, *ends, task.target)


def _are_falling_numbers(classes: list[str]) -> bool:
    """Return whether the classes are numbers, of which the first is higher. Sorted as text, 10 comes before 2."""
    try:
        return float(classes[0]) > float(classes[-1])
    except ValueError:
        return False


def _difference_of_means(task: ProbeTask, space: Space) -> Doubles:
    """Return the second class's mean less the first's. For numbers, return the mean's change per standard deviation.

    Only rows that are trained on count. Under cross-validation, those are all the rows.
    """
    train = task.plan.first_round.train if len(task.plan.folds) == 1 else task.plan.given[0]
    labels, view = task.labels[train.indices].astype(np.float64), train.view.at("layer")
    spread = labels.var() if isinstance(task, ClassificationProbeTask) else labels.std()
    shares = (labels - labels.mean()) / (spread or 1) / len(labels)
    read, rows = Gatherer(view, space.layers, recipe_for(view.whole, space.layers, {})), train.examples.rows
    first = read(rows[:1])  # subtracting it leaves exact zeros in a layer that never varies
    return np.asarray(sum(shares[block] @ (read(rows[block]) - first) for block in blocks(len(rows), view.width)))
