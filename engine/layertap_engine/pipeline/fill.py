"""Bring a store into being: plan it if nobody has, repair it, and compute the parts that are this run's."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from rich import filesize

from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import Corpus, open_corpus
from layertap_engine.store.claim import claim, existing_store
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.locks import working
from layertap_engine.store.manifest import Request
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from .compute import Advance
from .extractor import Extractor
from .launchers.launcher import Launcher
from .launchers.local import LocalLauncher
from .plan import plan_store, restore_records, restore_skips
from .resume import as_planned, inherited, matching_store

_FIXED_ROW_BYTES = 33  # record, index, start, end, segment, position, n_tokens and the text's offset

ShowProgress = Callable[[str, int], AbstractContextManager[Advance]]
"""Given a heading, and how many rows there are to do."""


def fill_store(flags: ExtractFlags, reading: Reading, progress: ShowProgress) -> StoreFolder:
    shard, path = _parse_shard(flags.shard), Path(flags.output).expanduser()
    if shard and flags.overwrite:
        raise InputError(
            "--shard cannot --overwrite: each would delete the others' work. Run --plan --overwrite first."
        )
    if flags.plan and (shard or flags.ray):
        raise InputError("--plan computes nothing. Run it first by itself, and then --shard or --ray.")
    if flags.ray and not isinstance(flags.model, str | os.PathLike):
        raise InputError("Ray's workers load the model themselves. Save the module, and give its folder.")
    previous = existing_store(path, overwrite=flags.overwrite)
    if planned := previous.manifest if previous and not flags.overwrite else None:
        flags = inherited(flags, planned)
    with open_corpus(flags.inputs, flags) as corpus, _launcher(flags) as launcher:
        extractor = launcher.extractor(flags, planned)
        request = extractor.request(reading, flags.format)
        return _Extraction(flags, corpus, request, launcher, progress).run(extractor)


def _launcher(flags: ExtractFlags) -> AbstractContextManager[Launcher]:
    if not flags.ray:
        return nullcontext(LocalLauncher())
    from .launchers.ray import connect

    return connect(flags.ray, flags.threads)


def _parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    match = re.fullmatch(
        r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard)
    )
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard cannot be {shard!r}. Write I/N, with I from 0: the shards of four are 0/4 to 3/4.")
    return int(match[1]), int(match[2])


class _Extraction:
    def __init__(
        self, flags: ExtractFlags, corpus: Corpus, request: Request, launcher: Launcher, progress: ShowProgress
    ) -> None:
        self._flags, self._corpus, self._request = flags, corpus, request
        self._launcher, self._progress = launcher, progress
        self._path, self._shard = Path(flags.output).expanduser(), _parse_shard(flags.shard)

    def run(self, extractor: Extractor) -> StoreFolder:
        path, part_rows = self._path, self._flags.part_rows
        store = self._resumed(extractor)
        if store and part_rows not in (None, store.manifest.part_rows):
            log.warning("%s is planned already, so --part-rows does nothing without --overwrite.", path)
        damaged = store.damaged_parts(self._share(store)) if store else []
        if store and not (damaged or store.missing_parts(self._share(store)) or store.has_damaged_skips()):
            self._report(store)
            return store
        try:
            with ExitStack() as presence, ExitStack() as claimed:
                claimed.enter_context(claim(path, shared=self._shard is not None))
                if store := self._resumed(extractor):  # again, now that nobody else can replace it
                    extractor = as_planned(extractor, store)
                else:
                    store = plan_store(path, self._corpus, extractor, self._request, part_rows)
                if self._shard:
                    presence.enter_context(working(path))
                    claimed.close()
                if missing := self._repair(store, damaged, extractor):
                    self._compute(store, missing, extractor)
        except OSError as error:
            kept = "Finished parts are kept: fix this, and run the command again without --overwrite."
            remedy = kept if store else "Fix this, and run the command again."
            raise LayertapError(f"Cannot write {path}: {first_line(error)}. {remedy}") from error
        if self._shard or self._flags.plan:
            self._report(store)
        return store

    def _resumed(self, extractor: Extractor) -> StoreFolder | None:
        if self._flags.overwrite:
            return None
        return matching_store(self._path, self._request, self._corpus, extractor.placement)

    def _share(self, store: StoreFolder) -> range:
        """The parts that are this run's."""
        first, step = self._shard or (0, 1)
        return range(first, 0 if self._flags.plan else len(store.manifest.parts), step)

    def _report(self, store: StoreFolder) -> None:
        count = len(store.manifest.parts)
        if self._flags.plan:
            where = "GPUs" if store.manifest.device == "cuda" else "CPUs (for GPUs, plan with --device cuda)"
            log.info("%s is planned for %s. It has %d parts, so as many shards have work.", self._path, where, count)
        elif not self._shard:
            log.info("%s is already complete.", self._path)
        elif taken := store.missing_parts(self._share(store)):
            raise LayertapError(f"Another process is computing parts {format_layers(taken)}. Run each shard only once.")
        else:
            log.info("Shard %d/%d has finished its %d of the %d parts.", *self._shard, len(self._share(store)), count)

    def _repair(self, store: StoreFolder, damaged: Sequence[int], extractor: Extractor) -> list[int]:
        """Make damaged parts missing, and see that every missing part has its records. Returns the missing ones."""
        if damaged:
            log.warning(
                "These parts of %s are damaged, and will be computed again: %s.", store.path, format_layers(damaged)
            )
        for part in damaged:
            store.file("done", part).unlink(missing_ok=True)
        if store.has_damaged_skips():
            log.warning("The list of skipped records in %s is damaged, and will be written again.", store.path)
            restore_skips(store, self._corpus, extractor)
        missing = store.missing_parts(self._share(store))
        if lost := store.damaged_records(missing):
            restore_records(store, set(lost), self._corpus, extractor)
        return missing

    def _compute(self, store: StoreFolder, missing: Sequence[int], extractor: Extractor) -> None:
        where, threads = self._launcher.describe(extractor, store, missing)
        rows, share = sum(store.manifest.parts[part].rows for part in missing), len(self._share(store))
        resuming = f"Resuming with {len(missing)} of {share} parts left: " if len(missing) < share else ""
        heading = (
            f"{resuming}{rows:,} rows, about {_expected_size(store, missing, rows, extractor)} on disk "
            f"({store.manifest.backend} back end, {where}, {threads} thread{'s' * (threads > 1)})"
        )
        with self._progress(heading, rows) as advance:
            self._launcher.run(extractor, store, missing, advance)


def _expected_size(store: StoreFolder, parts: Sequence[int], rows: int, extractor: Extractor) -> str:
    """Warns if the disk cannot take it."""
    records_bytes = sum(store.file("records", part).stat().st_size for part in parts)
    row_bytes = _FIXED_ROW_BYTES + (0 if extractor.options.no_vectors else extractor.vector_bytes)
    expected = rows * row_bytes + 2 * records_bytes  # the rows repeat the records' words and labels
    if expected > (free := shutil.disk_usage(store.path).free):
        log.warning(
            "%s needs about %s, and its disk has %s free. Make room, or choose fewer --layers.",
            *(store.path, filesize.decimal(expected), filesize.decimal(free)),
        )
    return filesize.decimal(expected)
