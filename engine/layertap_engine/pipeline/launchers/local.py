"""Compute parts on this machine: on threads, and with several GPUs in a process for each."""

from collections.abc import Sequence

from layertap_engine.config.flags import ExtractFlags
from layertap_engine.pipeline.audit import check_finished_rows
from layertap_engine.pipeline.compute import Advance
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.resume import check_arithmetic
from layertap_engine.pipeline.waits import Waits
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Manifest
from layertap_engine.system.gpus import device_kind, gpu_count
from .processes import run_with_children


class LocalLauncher:
    readers = None

    def extractor(self, flags: ExtractFlags, planned: Manifest | None) -> Extractor:
        """A login node may plan for GPUs that it lacks."""
        remote = flags.plan and device_kind(flags.device) == "cuda" and not gpu_count()
        return Extractor.of(flags, planned=planned, remote=remote)

    def describe(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int]) -> tuple[str, int]:
        check_finished_rows(extractor, store)
        check_arithmetic(extractor, store)
        gpus = ",".join(map(str, extractor.choice.gpus[: len(parts)]))
        return f"GPU {gpus}".strip() if store.manifest.device == "cuda" else "CPU", extractor.threads

    def run(self, extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> Waits:
        others = [f"cuda:{gpu}" for gpu in extractor.choice.gpus[1 : len(parts)]]
        return run_with_children(extractor, store, parts, others, advance)
