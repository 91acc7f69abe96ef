"""A worker in another process or on another machine. It needs only the store's folder and the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from layertap_engine.backends.choose import Placement
from layertap_engine.models.loading.load import load_model
from layertap_engine.pipeline.compute import Advance
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.resume import check_arithmetic
from layertap_engine.pipeline.run import run_parts
from layertap_engine.pipeline.waits import Waits
from layertap_engine.storage.choose import storage_at
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.locks import working
from layertap_engine.system.errors import InputError


@dataclass(frozen=True)
class Assignment:
    path: str
    plans: tuple[str, ...]
    """Their checksums."""
    model: str
    """A hub id, or an absolute path."""
    device: str
    threads: int

    @classmethod
    def of(cls, store: StoreFolder, extractor: Extractor, device: str, threads: int) -> Self:
        card = extractor.model.card
        model = card.name if card.revision else str(Path(card.name).expanduser().absolute())
        return cls(str(store.path), tuple(plan.checksum for plan in store.plans), model, device, threads)


class Worker:
    def __init__(self, assignment: Assignment) -> None:
        """Loads the model, once."""
        shared = "Every worker must see the store under the same URL, or path on a shared file system."
        found = StoreFolder.open(storage_at(assignment.path), remedy=shared).with_pending()
        self._store = StoreFolder(found.storage, found.plans[: len(assignment.plans)])
        manifest = self._store.manifest
        if tuple(plan.checksum for plan in self._store.plans) != assignment.plans:
            raise InputError(f"A worker finds another store at {assignment.path}. {shared}")
        planned, backend = manifest.model, manifest.backend
        revision = None if Path(assignment.model).is_absolute() else planned.revision
        model = load_model(assignment.model, revision, as_module=backend == "transformers")
        placement = Placement(backend, assignment.device, assignment.threads, mix=manifest.mix)
        if not (
            model.card.matches(planned)
            and (extractor := Extractor(model, manifest.options, placement)).card.matches(planned)
        ):
            raise InputError(f"A worker finds other weights in {assignment.model}. Give every machine the same model.")
        self._extractor = extractor
        check_arithmetic(self._extractor, self._store)

    def run(self, parts: Sequence[int], advance: Advance, waits: Waits) -> list[int]:
        """Returns those that are still missing, because another worker has them."""
        with working(self._store.storage.drafts):
            waits.add(run_parts(self._extractor, self._store, parts, advance).seconds)
        return self._store.missing_parts(parts)
