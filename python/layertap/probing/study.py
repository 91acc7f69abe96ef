"""Train every classifier that a study needs, and set their scores beside each other."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from layertap.probing.bits import conditional_entropy, entropy, interval
from layertap.probing.classify import Scores, Trainer, labelled
from layertap.probing.code_length import code_length
from layertap.probing.controls import OtherStores, static_inputs
from layertap.probing.inputs import Inputs, Vectors
from layertap.probing.representations import Reader
from layertap.probing.results import CodeLength, Conditional, Control, LayerProbe
from layertap.probing.task import Task
from layertap.spaces import Space
from layertap.workers import Workers
from layertap_engine.taps import Site
from layertap_kernels.arrays import Ints

_BASELINE = "0"

log = logging.getLogger("layertap")


@dataclass(frozen=True, eq=False)
class Fit:
    """A search for one classifier."""

    title: str
    inputs: Callable[[], Sequence[Inputs]]
    labels: Sequence[Ints]
    mdl: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
    scores: Scores
    dev_loss: float
    settings: dict[str, float]
    mdl: CodeLength | None


class Study:
    def __init__(self, task: Task, reader: Reader, spaces: Sequence[Space], seed: int) -> None:
        self._task, self._reader, self._spaces, self._seed = task, reader, spaces, seed
        self._views = [split.view for split in task.splits]
        self._rows = [split.examples.rows for split in task.splits]
        self.fits: dict[Hashable, Fit] = {}
        """By key. A control that does not depend on the layer is trained once."""
        self._controls: dict[str, dict[str, Hashable]] = {space.name: {} for space in spaces}
        self.h_t = entropy(labels := np.concatenate(task.labels))
        self.h_t_given_word = conditional_entropy(labels, np.concatenate(task.text_numbers)[:, 0])

    def add_layers(self, *, mdl: bool) -> None:
        for space in self._spaces:
            inputs = partial(self._vectors, space.site, space.layers)
            self.fits[space.name] = Fit(f"layer {space.name}", inputs, self._task.labels, mdl)

    def add_control(self, control: str, stores: OtherStores | None) -> None:
        task = self._task
        static = static_inputs(control, task, self._reader.join) if control.startswith("vectors:") else None
        labels = task.control_labels(self._seed) if control == "task" else task.labels
        for space in self._spaces:
            inputs: Callable[[], Sequence[Inputs]] = partial(list, static) if static else task.words
            same, place = (space.site, space.layers), None
            if stores:
                views, place = [stores.views[split.origin] for split in task.splits], stores.place_for(space)
                inputs = partial(replace(self._reader, fit_on=None).vectors, views, self._rows, *place)
            elif control == "task":
                inputs, place = partial(self._vectors, *same), same
            self._controls[space.name][control] = control, place
            self.fits[control, place] = Fit(control + f", layer {space.name}" * (place == same), inputs, labels)

    def add_conditional(self) -> None:
        for view in self._views:
            view.at("layer").resolve(0)
        self.fits.setdefault(_BASELINE, Fit("layer 0", partial(self._vectors, "layer", (0,)), self._task.labels))
        for space in self._spaces:
            if (name := space.name) != _BASELINE:
                self.fits["both", name] = Fit(f"layers {name} and 0", partial(self._both, space), self._task.labels)

    def run(self, workers: Workers, trials: int | None, device: str) -> dict[Hashable, Outcome]:
        def job(fit: Fit) -> Outcome:
            tick = workers.ticker(fit.title)
            trainer = Trainer(len(self._task.classes), trials, self._seed, device, tick, workers.run)
            train, dev, test = labelled(fit.inputs(), fit.labels)
            best = trainer.search(train, dev)
            scores, records = best.score(test), self._task.splits[0].examples.records
            if trials:  # a search takes long, and an interruption should not lose its figure
                log.info("%s: H(T|R) %.4f, accuracy %.4f", fit.title, scores.bits.mean(), scores.correct.mean())
            mdl = code_length(trainer, train, dev, records, best.architecture) if fit.mdl else None
            return Outcome(scores, best.dev_loss, best.settings, mdl)

        return dict(zip(self.fits, workers.run([partial(job, fit) for fit in self.fits.values()]), strict=True))

    def summarise(self, space: Space, outcomes: Mapping[Hashable, Outcome]) -> LayerProbe:
        spread = partial(interval, records=self._task.splits[2].examples.records, seed=self._seed)
        own = outcomes[space.name]
        bits, accuracy = float(own.scores.bits.mean()), float(own.scores.correct.mean())
        controls = []
        for name, key in self._controls[space.name].items():
            scores = outcomes[key].scores
            its_bits, its_accuracy = float(scores.bits.mean()), float(scores.correct.mean())
            selectivity, gains = accuracy - its_accuracy if name == "task" else None, scores.bits - own.scores.bits
            controls.append(Control(name, its_accuracy, its_bits, its_bits - bits, spread(gains), selectivity))
        conditional = None
        if both := outcomes.get(("both", space.name)):
            before, after = outcomes[_BASELINE].scores.bits, both.scores.bits
            gains = before - after
            conditional = Conditional(float(before.mean()), float(after.mean()), float(gains.mean()), spread(gains))
        low, high = spread(own.scores.bits)
        return LayerProbe(
            layer=space.layer,
            site=space.site,
            accuracy=accuracy,
            accuracy_interval=spread(own.scores.correct),
            h_t_given_r=bits,
            h_t_given_r_interval=(low, high),
            mi=self.h_t - bits,
            mi_interval=(self.h_t - high, self.h_t - low),
            dev_loss=own.dev_loss,
            settings=own.settings,
            controls=tuple(controls),
            conditional=conditional,
            mdl=own.mdl,
        )

    def _vectors(self, site: Site, layers: Sequence[int]) -> list[Vectors]:
        return self._reader.vectors(self._views, self._rows, site, layers)

    def _both(self, space: Space) -> list[Vectors]:
        pairs = zip(self._vectors(space.site, space.layers), self._vectors("layer", (0,)), strict=True)
        return [Vectors(layer.sources + baseline.sources, layer.rows) for layer, baseline in pairs]
