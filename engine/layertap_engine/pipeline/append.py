"""What an append takes over from its store, and which of its inputs are new."""

import msgspec

from layertap_engine.backends.choose import Placement
from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.names import find_name
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import Corpus
from layertap_engine.corpus.inputs import InputFile
from layertap_engine.corpus.readers.columns import TEXT_NAMES
from layertap_engine.storage.protocol import Storage
from layertap_engine.store.claim import existing_store
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Manifest, Request
from layertap_engine.system.errors import InputError, log
from .resume import Target, differences

_LAYOUT = ("text_column", "pair_column", "group_by", "columns", "sheet", "records")
"""These say how a file is read, so each append may have its own."""


def store_to_extend(storage: Storage) -> StoreFolder:
    if not (store := existing_store(storage)):
        raise InputError(f"There is no store at {storage.path} to append to. Leave out --append, to make one.")
    return store


def as_in_store(flags: ExtractFlags, reading: Reading, store: StoreFolder) -> tuple[ExtractFlags, Reading, set[str]]:
    """With the store's value for each flag that is not given. Also returns those that hold only where they apply."""
    manifest = (store.pending if store.pending and not flags.overwrite else store.plans[-1]).manifest
    if not flags.is_given("model") and manifest.model.name.startswith("<"):
        raise InputError(f"{store.path} was made with a live module. Give it again, as model and tokenizer.")
    own = manifest.flags | manifest.options.spelt_out | {"model": manifest.model.name, "part_rows": manifest.part_rows}
    given = {*filter(flags.is_given, own), "labels", *["words"] * flags.is_given("word")}
    taken = {name: value for name, value in own.items() if name not in given}
    reading = msgspec.structs.replace(
        reading, **{name: taken[name] for name in {*taken} & {*Reading.__struct_fields__}}
    )
    return flags.but(**taken), reading, {*_LAYOUT} - given


def append_target(
    storage: Storage, request: Request, corpus: Corpus, placement: Placement, typed: Reading, *, overwrite: bool
) -> Target:
    """`overwrite` gives up an unfinished append. Nothing else is ever replaced. `typed` inherits nothing."""
    store = store_to_extend(storage)
    own = {name: getattr(store.manifest.reading, name) for name in (*_LAYOUT, "labels", "on_error")}
    comparable = msgspec.structs.replace(request, reading=msgspec.structs.replace(request.reading, **own))
    if found := "; ".join(differences(store.manifest, comparable, placement)):
        raise InputError(f"{storage.path} was made with {found}. An append takes the store's own: leave that flag out.")

    def holders(file: InputFile) -> list[int]:
        return [number for number, plan in enumerate(store.plans) if _holds(plan.manifest, file, typed)]

    for member in corpus.members:
        _refuse_other_reading(
            store, [store.plans[number].manifest for number in holders(member.files[0])], member.files, typed
        )
    new = corpus.only(lambda file: not holders(file), store.next_record)
    if not new.inputs and not (overwrite and store.pending):
        plans = sorted({number for file in corpus.inputs for number in holders(file)})
        return Target(store, [part for number in plans for part in store.parts_by_plan[number]], new)
    if store.pending and not overwrite:
        pending = store.pending.manifest
        if _identities(pending.inputs) != _identities(new.inputs) or pending.reading != request.reading:
            raise InputError(
                f"{storage.path} has an unfinished append of {pending.inputs[0].path}. Run that command again as it "
                "was, or give it up by adding --overwrite, which with --append replaces nothing else."
            )
        return Target(whole := store.with_pending(), whole.parts_by_plan[-1], new)
    store.require_complete()
    return Target(store, (), new)


def announce(store: StoreFolder, given: Corpus, new: Corpus) -> None:
    """Before an append is planned."""
    if known := [file.path for file in given.inputs if file not in new.inputs and file.format != "labels"]:
        more = f" and {len(known) - 1:,} more" * (len(known) > 1)
        log.warning("Passing over what is already in %s: %s%s.", store.path, known[0], more)
    before = {
        file.path: file.sha256 for file in store.manifest.inputs if file.format != "python" and file.path != "<stdin>"
    }
    for path in [file.path for file in new.inputs if before.get(file.path, file.sha256) != file.sha256][:1]:
        log.warning("%s was read into the store before, with other contents. All its records are added now.", path)
    if store.manifest.reading.max_per_word:
        log.warning("--max-per-word counts for each append by itself.")


def _holds(manifest: Manifest, file: InputFile, reading: Reading) -> bool:
    """Another sheet or column of the same file is another input."""
    was, usual = manifest.reading, find_name(reading.text_column or "", TEXT_NAMES)
    is_alike = (
        (reading.text_column in (None, was.text_column) or bool(usual and not was.text_column))
        and reading.pair_column in (None, was.pair_column)
        and (reading.sheet in (None, was.sheet) or not was.sheet)
    )
    return is_alike and any(file.sha256 == own.sha256 and own.format != "labels" for own in manifest.inputs)


def _refuse_other_reading(store: StoreFolder, holders: list[Manifest], files: list[InputFile], typed: Reading) -> None:
    """A text that the store has would be passed over, and with it whatever is new in its labels or its flags."""
    text, *labels = files

    def difference(manifest: Manifest) -> str | None:
        after = manifest.inputs[[file.sha256 for file in manifest.inputs].index(text.sha256) + 1 :]
        own = {*zip(manifest.reading.labels, (file.sha256 for file in after), strict=False)}
        if not own.issuperset(zip(typed.labels, (file.sha256 for file in labels), strict=False)):
            return "labels"
        given = (
            name for name in ("group_by", "columns", "records") if getattr(typed, name) != getattr(Reading(), name)
        )
        return next((name for name in given if getattr(typed, name) != getattr(manifest.reading, name)), None)

    if holders and all(found := list(map(difference, holders))):
        remedy = "Add them with `layertap label`, or extract" if found[0] == "labels" else "Extract"
        raise InputError(
            f"{text.path} is already in {store.path}, but was read with other --{dashed(str(found[0]))}. "
            f"{remedy} a new store."
        )


def _identities(inputs: tuple[InputFile, ...]) -> list[InputFile]:
    return [msgspec.structs.replace(file, path="") for file in inputs]
