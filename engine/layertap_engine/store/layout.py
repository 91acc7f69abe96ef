"""The names of a store's files.

Plans are numbered. Plan 0 is the manifest, and each append adds a plan with the next number.
"""

import re

from layertap_engine.storage.storage import DRAFTS, Storage

MANIFEST = "manifest.json"
APPENDS = "appends"
LABELS = "labels"
REQUIRED_FOLDERS = ("done", "rows", "stats", "records")
"""The folders in which every finished part has a file."""
CHECKS = "checks"
"""The folder of page checksums. The parts that early releases wrote have no file in it."""
PART_FOLDERS = (*REQUIRED_FOLDERS, CHECKS)
PLANNING = f"{DRAFTS}/layertap.planning"
"""An empty file that marks a folder as ours while it has no manifest."""

_PART_FILE = re.compile(r"\w+/part-(\d{8})\..*")
_ENTRY_FILE = re.compile(r"\w+/(\d{8}|[0-9a-f]{32})\.(json|done|skipped\.jsonl|parquet)")
_NUMBERED_FILE = re.compile(r"/(\d{8})\.(json|done)$")


def part_name(folder: str, part: int, file_format: str) -> str:
    suffix = {"done": "json", "stats": "arrow", CHECKS: "sums"}.get(folder, file_format)
    return f"{folder}/part-{part:08d}.{suffix}"


def plan_name(number: int) -> str:
    return f"{APPENDS}/{number:08d}.json" if number else MANIFEST


def commit_name(number: int) -> str:
    """Return the name of the file that commits an append. It does so by holding the checksum of the append's plan."""
    return f"{APPENDS}/{number:08d}.done"


def skipped_name(number: int) -> str:
    """Return the name of the file that lists the records that a plan skipped."""
    return f"{APPENDS}/{number:08d}.skipped.jsonl" if number else "skipped.jsonl"


def part_files(storage: Storage, folder: str, first: int = 0) -> dict[str, int]:
    """Return the sizes of the files of the parts from `first` on. Any files that a user keeps there are left out."""
    sizes = {}
    for name, size in storage.sizes(folder).items():
        match = _PART_FILE.fullmatch(name)
        if match and int(match[1]) >= first:
            sizes[name] = size
    return sizes


def list_entries(storage: Storage, folder: str) -> list[str]:
    """Return the sorted names of the store's own files in `APPENDS` or `LABELS`."""
    return sorted(filter(_ENTRY_FILE.fullmatch, storage.sizes(folder)))


def last_number(names: list[str]) -> int:
    """Return the highest number among names from `list_entries`, or 0 if there is none."""
    return max((int(match[1]) for match in map(_NUMBERED_FILE.search, names) if match), default=0)


def has_parts(storage: Storage) -> bool:
    """Return whether a folder holds a store's parts. If so, it is a store even if its manifest is damaged or gone."""
    if storage.exists(PLANNING):
        # A remote store has no lock to show that its writer has died, so only --overwrite may clear what is left.
        return not storage.is_local
    has_records = any(storage.exists(part_name("records", 0, file_format)) for file_format in ("arrow", "parquet"))
    return has_records and (not storage.is_local or storage.exists("done") or storage.exists(MANIFEST))
