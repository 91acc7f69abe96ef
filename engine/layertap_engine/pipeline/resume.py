"""When a run may go on with a store that is already there, and what it takes over from it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layertap_engine.backends.choose import Placement
from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.options import CONVENTIONS, shown
from layertap_engine.corpus.corpus import Corpus
from layertap_engine.storage.protocol import Storage
from layertap_engine.store.claim import existing_store
from layertap_engine.store.conventions import Conventions, unrepeatable
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Manifest, Request
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.gpus import device_kind, gpu_count
from .extractor import Extractor
from .settle import LARGE

_NEW_DEFAULTS = ("start_token", "spacing", "control_tokens", "recipe", "prompt")
"""A store of conventions 1 was made before these flags had today's defaults."""


def inherited(flags: ExtractFlags, manifest: Manifest) -> ExtractFlags:
    """The hub may have moved on since the store was begun, and the model must be loaded as it was then."""
    if manifest.options.conventions < CONVENTIONS:
        flags = flags.but(
            **{name: manifest.options.spelt_out[name] for name in _NEW_DEFAULTS if not flags.changed([name])}
        )
    if manifest.model.name != str(flags.model):
        return flags
    backend = "transformers" if (flags.backend, manifest.backend) == ("auto", "transformers") else flags.backend
    if manifest.model.family in LARGE and manifest.options.precision == flags.precision:  # its default has changed
        flags = flags.but(dtype=flags.dtype or manifest.options.dtype)
    return flags.but(revision=flags.revision or manifest.model.revision, backend=backend)


class Target(NamedTuple):
    """What a run finds at its output."""

    store: StoreFolder | None
    parts: Sequence[int]
    """Those that hold its inputs. If there are none yet, it has to plan."""
    corpus: Corpus
    """What it would plan."""


def resumed_target(storage: Storage, request: Request, corpus: Corpus, placement: Placement) -> Target:
    """A store that is there is refused unless it is what is asked for."""
    if not (store := existing_store(storage)):
        return Target(None, (), corpus)
    planned = store.plans[0].manifest
    others = list(_other_inputs(planned, corpus))
    if found := [*differences(planned, request, placement), *others]:
        remedy = "To add to it, give --append. Otherwise choose" if found == others else "Choose"
        raise InputError(
            f"{storage.path} holds a store made with {'; '.join(found)}. {remedy} another -o, or add --overwrite."
        )
    return Target(store, store.parts, corpus)


def as_planned(extractor: Extractor, store: StoreFolder) -> Extractor:
    """One store never mixes two back ends, or CPUs and GPUs."""
    asked, manifest = extractor.placement, store.manifest
    free = device_kind(asked.device) == "auto"
    if (device := manifest.device if free else asked.device) == "cuda" and not (asked.remote or gpu_count()):
        raise InputError(f"{store.path} was begun for a GPU, and there is none here. Move, or start a new store.")
    if device == "cpu" and free and gpu_count():
        log.warning(
            "There is a GPU, but %s was planned for the CPU. Plan again with --device cuda --overwrite.", store.path
        )
    return replace(extractor, placement=replace(asked, backend=manifest.backend, device=device, mix=manifest.mix))


def outdated(store: StoreFolder, extractor: Extractor, flags: ExtractFlags) -> str:
    """How a store that an earlier release made differs from the one that the same `flags` would make today."""
    if store.manifest.options.conventions == CONVENTIONS:
        return ""
    today = Extractor.of(flags, extractor.model, remote=True)
    if today.options.recipe != store.manifest.options.recipe:
        return "--recipe (none and sentence-transformers)"
    typed = any(today.tokenizer.typed.found_in(block["text"]).any() for block in store.records())
    return "; ".join(Conventions.of(store).conflicts(Conventions.of(store, today.options, typed=typed)))


def check_repeatable(store: StoreFolder, extractor: Extractor) -> None:
    """Before rows are added to a store, or made again."""
    if rule := unrepeatable(store.manifest, respaced=extractor.card.respaced):
        raise InputError(
            f"{store.path} was made by an earlier release, and {rule} changed since. New rows would not be like its "
            "own. It still opens. To extract anew, choose another -o, or give --overwrite without --append."
        )


def check_arithmetic(extractor: Extractor, store: StoreFolder) -> None:
    """Loads the back end. The native one's errors follow from its arithmetic, so they show whether that has changed."""
    choice, planned = extractor.choice, store.manifest
    alike = choice.mix == planned.mix and np.allclose(choice.error or 0, planned.error or 0, rtol=1e-9, atol=0)
    if planned.backend == "native" and not alike:
        log.warning(
            "%s was begun by a release that rounds otherwise. The new parts keep the limit on error, but their bytes "
            "will differ from those that it would have written. For a store of one kind, use --overwrite.",
            store.path,
        )


def differences(planned: Manifest, asked: Request, placement: Placement) -> Iterator[str]:
    """In the user's terms, but for the inputs."""
    if not planned.model.matches(asked.model):
        same_name = planned.model.name == asked.model.name
        yield "other weights, settings, hooks or recipe in the model" if same_name else f"--model {planned.model.name}"
    else:
        for (name, was), now in zip(planned.flags.items(), asked.flags.values(), strict=True):
            if was != now:
                yield f"--{dashed(name)} {shown(name, was):.60} (now {shown(name, now):.60})"
    places = {
        "backend": (planned.backend, placement.backend),
        "device": (planned.device, device_kind(placement.device)),
    }
    yield from (f"--{flag} {was} (now {now})" for flag, (was, now) in places.items() if now not in ("auto", was))


def _other_inputs(planned: Request, corpus: Corpus) -> Iterator[str]:
    before, after = planned.inputs, corpus.inputs
    if [file.sha256 for file in before] != [file.sha256 for file in after]:
        same_names = [file.path for file in before] == [file.path for file in after]
        names = ", ".join(file.path for file in before[:3]) + ", ..." * (len(before) > 3)
        yield f"other contents in {names}" if same_names else f"the input {names}"
    elif [(file.format, file.encoding) for file in before] != [(file.format, file.encoding) for file in after]:
        yield "another --input-format or --encoding"
    elif [file.split for file in before] != [file.split for file in after]:
        yield "other splits"
