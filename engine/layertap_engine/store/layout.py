"""The names of a store's files. Plan 0 is the manifest, and each append has the next number."""

import re

from layertap_engine.storage.protocol import DRAFTS, Storage

MANIFEST, APPENDS, LABELS = "manifest.json", "appends", "labels"
FOLDERS = ("done", "rows", "stats", "records")
"""Each has a file for each part."""
CHECKS = "checks"
"""So has this, except for the parts that were written before it was introduced."""
PART_FOLDERS = (*FOLDERS, CHECKS)
PLANNING = f"{DRAFTS}/layertap.planning"
"""Vouches for a folder while it has no manifest."""
GIVEN_UP = "given up"
"""In place of the checksum that would commit an append."""

_PART = re.compile(r"\w+/part-(\d{8})\..*")
_ENTRY = re.compile(r"\w+/(\d{8}|[0-9a-f]{32})\.(json|done|skipped\.jsonl|parquet)")


def part_name(folder: str, part: int, file_format: str) -> str:
    suffix = {"done": "json", "stats": "arrow", CHECKS: "sums"}.get(folder, file_format)
    return f"{folder}/part-{part:08d}.{suffix}"


def plan_name(number: int) -> str:
    return f"{APPENDS}/{number:08d}.json" if number else MANIFEST


def commit_name(number: int) -> str:
    """It makes an append a part of the store, if it holds that plan's checksum."""
    return f"{APPENDS}/{number:08d}.done"


def skipped_name(number: int) -> str:
    return f"{APPENDS}/{number:08d}.skipped.jsonl" if number else "skipped.jsonl"


def part_files(storage: Storage, folder: str, first: int = 0) -> dict[str, int]:
    """The sizes of a store's own files, from the part `first` on. Users may keep theirs beside them."""
    files = storage.sizes(folder).items()
    return {name: size for name, size in files if (own := _PART.fullmatch(name)) and int(own[1]) >= first}


def entries(storage: Storage, folder: str) -> list[str]:
    """The store's own files in `APPENDS` or `LABELS`, in order."""
    return sorted(filter(_ENTRY.fullmatch, storage.sizes(folder)))


def last_number(names: list[str]) -> int:
    """Of some `entries`, or 0."""
    return max((int(found[1]) for name in names if (found := re.search(r"/(\d{8})\.(json|done)$", name))), default=0)


def has_parts(storage: Storage) -> bool:
    """Whether a folder is a store, whatever has become of its manifest."""
    if storage.exists(PLANNING):
        return not storage.is_local  # with no lock to hold, only --overwrite may clear what is left there
    has_records = any(storage.exists(part_name("records", 0, file_format)) for file_format in ("arrow", "parquet"))
    return has_records and (not storage.is_local or storage.exists("done") or storage.exists(MANIFEST))
