"""What `fill` needs from whatever computes the parts."""

from collections.abc import Sequence
from typing import Protocol

from layertap_engine.config.flags import ExtractFlags
from layertap_engine.pipeline.compute import Advance
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.scan import OpenReaders
from layertap_engine.pipeline.waits import Waits
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Manifest


class Launcher(Protocol):
    @property
    def readers(self) -> OpenReaders | None:
        """What scans the corpus for a plan, if not this machine."""

    def extractor(self, flags: ExtractFlags, planned: Manifest | None) -> Extractor:
        """For the devices that its workers have, which need not be this machine's."""

    def describe(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int]) -> tuple[str, int]:
        """Where the parts will run, and on how many threads. Refuses if they cannot."""

    def run(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> Waits: ...
