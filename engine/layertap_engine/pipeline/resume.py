"""Go on with a store that is already there, either to finish it or to append to it.

A run first takes over the store's settings. It then checks that what it was asked for agrees with the store, and finds
the parts that hold its inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from layertap_engine.backends.choose import Placement
from layertap_engine.config.choices import find_name
from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.options import CONVENTIONS, Reading, format_flag_value
from layertap_engine.corpus.corpus import Corpus
from layertap_engine.corpus.inputs import InputFile
from layertap_engine.corpus.readers.columns import TEXT_NAMES
from layertap_engine.storage.storage import Storage
from layertap_engine.store.conventions import Conventions, unrepeatable_rule
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Manifest, Request
from layertap_engine.store.writing import existing_store
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.gpus import device_kind, gpu_count
from .extractor import Extractor

_FILE_FLAGS = ("text_column", "pair_column", "group_by", "columns", "sheet", "records")
"""These flags say how a file is read, so each append may have its own values for them."""
_FEEDING_FLAGS = ("start_token", "spacing", "control_tokens", "recipe", "prompt")
"""These flags say how text is fed to the model. A store of conventions 1 was made with other defaults for them."""


@dataclass(frozen=True)
class Settings:
    """A run's flags, after it has taken over those that the store decides."""

    flags: ExtractFlags
    reading: Reading
    given_flags: ExtractFlags
    """The flags as the user gave them."""
    given_reading: Reading
    optional_flags: set[str] = field(default_factory=set)
    """The flags that were taken over, and that hold only for the input files to which they apply."""
    store_device: str | None = None
    """The kind of device that the store was planned for, if the run goes on with one."""


def take_over_flags(storage: Storage, flags: ExtractFlags, reading: Reading) -> Settings:
    """Fill in, from the store that is there, flags that the user left out. This comes before the model is loaded.

    An append takes over every flag. A run that resumes a store is the same command again, so it takes over only what
    that command could now decide otherwise.
    """
    store = _store_to_append_to(storage) if flags.append else existing_store(storage, overwrite=flags.overwrite)
    if not store or (flags.overwrite and not flags.append):
        return Settings(flags, reading, flags, reading)

    latest = store.pending if store.pending and not flags.overwrite else store.plans[-1]
    manifest = latest.manifest
    stored: dict[str, Any] = {}
    if flags.append:
        if not flags.is_given("model") and manifest.model.name.startswith("<"):
            raise InputError(f"{store.path} was made with a live module. Give it again, as model and tokenizer.")
        stored = manifest.flags | manifest.options.explicit_flags
        stored |= {"model": manifest.model.name, "part_rows": manifest.part_rows}
        del stored["labels"]  # they belong to one input
        if manifest.chat_template and manifest.options.start_token:  # it is the default, and must not be named
            del stored["start_token"]
        if flags.is_given("word"):
            del stored["words"]
    elif manifest.options.conventions < CONVENTIONS:
        stored = {name: manifest.options.explicit_flags[name] for name in _FEEDING_FLAGS}
    taken = {name: value for name, value in stored.items() if not flags.is_given(name)}
    taken_reading = {name: value for name, value in taken.items() if name in Reading.__struct_fields__}
    return Settings(
        flags=_with_model_as_before(flags.but(**taken), [manifest, store.manifest]),
        reading=msgspec.structs.replace(reading, **taken_reading),
        given_flags=flags,
        given_reading=reading,
        optional_flags=taken.keys() & _FILE_FLAGS,
        store_device=store.manifest.device,
    )


def _with_model_as_before(flags: ExtractFlags, manifests: Sequence[Manifest]) -> ExtractFlags:
    """If one of the `manifests` names the same model, see that it is loaded and stored as it was then."""
    manifest = next((one for one in manifests if one.model.name == str(flags.model)), None)
    if not manifest:
        return flags
    flags = flags.but(revision=flags.revision or manifest.model.revision)  # the hub may have moved on
    if flags.backend == "auto" and manifest.backend == "transformers":  # it needs the model as a torch module
        flags = flags.but(backend="transformers")
    if manifest.options.precision == flags.precision == "fast" and manifest.options.dtype == "float16":
        flags = flags.but(dtype=flags.dtype or "float16")  # earlier releases chose that for every model
    return flags


def take_over_backend(extractor: Extractor, store: StoreFolder) -> Extractor:
    """Take over what the store settled once its model was loaded, so that its new rows are made like its old ones.

    That is the back end, the kind of device, and the options that no flag sets. The run must be known to agree with the
    store.
    """
    asked, manifest = extractor.placement, store.manifest
    is_automatic = device_kind(asked.device) == "auto"
    device = manifest.device if is_automatic else asked.device
    if device == "cuda" and not (asked.remote or gpu_count()):
        raise InputError(f"{store.path} was begun for a GPU, and there is none here. Move, or start a new store.")
    if device == "cpu" and is_automatic and gpu_count():
        log.warning(
            "There is a GPU, but %s was planned for the CPU. Plan again with --device cuda --overwrite.", store.path
        )
    return replace(
        extractor,
        options=msgspec.structs.replace(extractor.options, **manifest.options.derived),
        placement=replace(asked, backend=manifest.backend, device=device),
    )


def changes_since_release(store: StoreFolder, extractor: Extractor, given_flags: ExtractFlags) -> str:
    """Say how a store of an earlier release differs from the one that the same flags make today, if it does."""
    if store.manifest.options.conventions == CONVENTIONS:
        return ""
    today = Extractor.of(given_flags, extractor.model, remote=True)
    if today.options.recipe != store.manifest.options.recipe:
        return "--recipe (none and sentence-transformers)"
    has_control_tokens = any(today.tokenizer.typed.found_in(block["text"]).any() for block in store.records())
    return "; ".join(Conventions.of(store).conflicts(Conventions.of(store, today.options, typed=has_control_tokens)))


def check_repeatable(store: StoreFolder, extractor: Extractor) -> None:
    """Refuse to compute rows for a store whose rules this release can no longer follow."""
    if rule := unrepeatable_rule(store.manifest, respaced=extractor.card.respaced):
        raise InputError(
            f"{store.path} was made by an earlier release, and {rule} changed since. New rows would not be like its "
            "own. It still opens. To extract anew, choose another -o, or give --overwrite without --append."
        )


def check_chat_template(manifest: Manifest, extractor: Extractor) -> None:
    """Refuse a model whose chat template is not the one that a store's conversations went through."""
    chat = extractor.model.tokenizer.chat
    if manifest.chat_template not in (None, chat and chat.hash):
        raise InputError(
            f"The chat template of {extractor.card.name} has changed since it made the store. Put the old one back, "
            "or extract a new store."
        )


class Target(NamedTuple):
    """What a run finds at its output."""

    store: StoreFolder | None
    parts: Sequence[int]
    """The parts that hold the run's inputs. If there are none yet, the run has to plan."""
    corpus: Corpus
    """The inputs that it would plan."""


def target_to_resume(storage: Storage, request: Request, corpus: Corpus, placement: Placement) -> Target:
    """Find the store that a run without `--append` goes on with. Any store but the one asked for is refused."""
    store = existing_store(storage)
    if not store:
        return Target(None, (), corpus)
    planned = store.plans[0].manifest
    other_settings = list(_differing_settings(planned, request, placement))
    if differences := [*other_settings, *_differing_inputs(planned, corpus)]:
        remedy = "Choose" if other_settings else "To add to it, give --append. Otherwise choose"
        raise InputError(
            f"{storage.path} holds a store made with {'; '.join(differences)}. {remedy} another -o, or add --overwrite."
        )
    return Target(store, store.parts, corpus)


def _differing_settings(planned: Manifest, asked: Request, placement: Placement) -> Iterator[str]:
    """Name each setting in which the store differs from what is asked, as the user would type it."""
    if not planned.model.matches(asked.model):
        same_name = planned.model.name == asked.model.name
        yield "other weights, settings, hooks or recipe in the model" if same_name else f"--model {planned.model.name}"
    else:
        for (name, was), now in zip(planned.flags.items(), asked.flags.values(), strict=True):
            if was != now:
                yield f"--{dashed(name)} {format_flag_value(name, was):.60} (now {format_flag_value(name, now):.60})"
        were, are = planned.options, asked.options
        if were.interventions == are.interventions and were.direction_hashes != are.direction_hashes:
            yield "other directions in the same file"
    if placement.backend not in ("auto", planned.backend):
        yield f"--backend {planned.backend} (now {placement.backend})"
    if (device := device_kind(placement.device)) not in ("auto", planned.device):
        yield f"--device {planned.device} (now {device})"


def _differing_inputs(planned: Request, corpus: Corpus) -> Iterator[str]:
    """Say how the store's inputs differ from the corpus, if they do."""
    before, now = planned.inputs, corpus.inputs
    if [file.sha256 for file in before] != [file.sha256 for file in now]:
        same_names = [file.path for file in before] == [file.path for file in now]
        names = ", ".join(file.path for file in before[:3])
        if len(before) > 3:
            names += ", ..."
        yield f"other contents in {names}" if same_names else f"the input {names}"
    elif [(file.format, file.encoding) for file in before] != [(file.format, file.encoding) for file in now]:
        yield "another --input-format or --encoding"
    elif [file.split for file in before] != [file.split for file in now]:
        yield "other splits"


def target_to_append(
    storage: Storage, request: Request, corpus: Corpus, placement: Placement, given: Reading, *, overwrite: bool
) -> Target:
    """Find the store that an append goes to, and which of the inputs are new to it.

    `given` holds only the user's own flags. `overwrite` gives up an unfinished append, and replaces nothing else.
    """
    store = _store_to_append_to(storage)
    may_differ = {name: getattr(store.manifest.reading, name) for name in (*_FILE_FLAGS, "labels", "on_error")}
    comparable = msgspec.structs.replace(request, reading=msgspec.structs.replace(request.reading, **may_differ))
    if differences := "; ".join(_differing_settings(store.manifest, comparable, placement)):
        raise InputError(
            f"{storage.path} was made with {differences}. An append takes the store's own: leave that flag out."
        )

    def plans_holding(file: InputFile) -> list[int]:
        return [number for number, plan in enumerate(store.plans) if _holds(plan.manifest, file, given)]

    for member in corpus.members:
        manifests = [store.plans[number].manifest for number in plans_holding(member.files[0])]
        _check_read_alike(store, manifests, member.files, given)
    new = corpus.only(lambda file: not plans_holding(file), store.next_record)
    if not new.inputs and not (overwrite and store.pending):
        plans = sorted({number for file in corpus.inputs for number in plans_holding(file)})
        return Target(store, [part for number in plans for part in store.parts_by_plan[number]], new)
    if store.pending and not overwrite:
        pending = store.pending.manifest
        if _without_paths(pending.inputs) != _without_paths(new.inputs) or pending.reading != request.reading:
            raise InputError(
                f"{storage.path} has an unfinished append of {pending.inputs[0].path}. Run that command again as it "
                "was, or give it up by adding --overwrite, which with --append replaces nothing else."
            )
        store = store.with_pending()
        return Target(store, store.parts_by_plan[-1], new)
    store.require_complete()
    return Target(store, (), new)


def warn_before_append(store: StoreFolder, given: Corpus, new: Corpus) -> None:
    """Tell the user which of the `given` inputs are passed over, and what else about an append may surprise them."""
    if known := [file.path for file in given.inputs if file not in new.inputs and file.format != "labels"]:
        more = f" and {len(known) - 1:,} more" if len(known) > 1 else ""
        log.warning("Passing over what is already in %s: %s%s.", store.path, known[0], more)
    old_hashes = {
        file.path: file.sha256 for file in store.manifest.inputs if file.format != "python" and file.path != "<stdin>"
    }
    if changed := [file.path for file in new.inputs if old_hashes.get(file.path, file.sha256) != file.sha256]:
        log.warning(
            "%s was read into the store before, with other contents. All its records are added now.", changed[0]
        )
    if store.manifest.reading.max_per_word:
        log.warning("--max-per-word counts for each append by itself.")


def _store_to_append_to(storage: Storage) -> StoreFolder:
    store = existing_store(storage)
    if not store:
        raise InputError(f"There is no store at {storage.path} to append to. Leave out --append, to make one.")
    return store


def _holds(manifest: Manifest, file: InputFile, given: Reading) -> bool:
    """Return whether a plan has this input. Another sheet or column of the same file counts as another input."""
    was = manifest.reading
    names_the_default_column = not was.text_column and find_name(given.text_column or "", TEXT_NAMES)
    if given.text_column not in (None, was.text_column) and not names_the_default_column:
        return False
    if given.pair_column not in (None, was.pair_column):
        return False
    if was.sheet and given.sheet not in (None, was.sheet):
        return False
    return any(file.sha256 == stored.sha256 and stored.format != "labels" for stored in manifest.inputs)


def _check_read_alike(store: StoreFolder, manifests: list[Manifest], files: list[InputFile], given: Reading) -> None:
    """Refuse a text that the store has, if it now comes with other labels or flags. They would be lost in silence.

    `files` are the text and its files of labels, and `manifests` are those of the plans that have the text.
    """
    text, *label_files = files

    def differing_flag(manifest: Manifest) -> str | None:
        hashes = [file.sha256 for file in manifest.inputs]
        stored_labels = set(zip(manifest.reading.labels, hashes[hashes.index(text.sha256) + 1 :], strict=False))
        if not stored_labels.issuperset(zip(given.labels, (file.sha256 for file in label_files), strict=False)):
            return "labels"
        for name in ("group_by", "columns", "records"):
            if getattr(given, name) not in (getattr(Reading(), name), getattr(manifest.reading, name)):
                return name
        return None

    flags = [differing_flag(manifest) for manifest in manifests]
    if flags and all(flags):
        remedy = "Add them with `layertap label`, or extract" if flags[0] == "labels" else "Extract"
        raise InputError(
            f"{text.path} is already in {store.path}, but was read with other --{dashed(str(flags[0]))}. "
            f"{remedy} a new store."
        )


def _without_paths(inputs: tuple[InputFile, ...]) -> list[InputFile]:
    return [msgspec.structs.replace(file, path="") for file in inputs]
