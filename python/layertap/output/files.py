"""Check a result's path or URL before the work is done, and write it whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from layertap_engine.config.choices import PathLike
from layertap_engine.storage.choose import storage_at
from layertap_engine.storage.locations import Location, Url, locate_output
from layertap_engine.store.layout import APPENDS, LABELS, MANIFEST, PART_FOLDERS
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.system.publish import guarded_draft, publishing


def check_output(output: PathLike, flag: str, suffixes: Sequence[str] = (), *, overwrite: bool) -> Location:
    path = locate_output(output)
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} cannot write {path}. End its name with {' or '.join(suffixes)}.")
    if path.is_dir() if isinstance(path, Path) else path.count("/") < 3 or storage_at(path).sizes():
        raise InputError(f"{path} is a folder, and {flag} writes a file. Give the file's name.")
    real = path.resolve() if isinstance(path, Path) else path
    inside = real.parent.name in (*PART_FOLDERS, APPENDS, LABELS) and MANIFEST in names_in(real.parent.parent)
    if inside or (real.name == MANIFEST and "rows" in names_in(real.parent)):
        raise InputError(f"{path} lies among a store's own files. Choose another {flag}.")
    exists = path.exists() if isinstance(path, Path) else storage_at(path.parent).exists(path.name)
    if exists and not ((is_file := isinstance(path, Url) or path.is_file()) and overwrite):
        raise InputError(f"{path} exists. Choose another {flag}{', or replace it with --overwrite' * is_file}.")
    if isinstance(real, Path):
        folder = next(parent for parent in real.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write into {folder}. Choose another {flag}.")
    return path


def names_in(folder: Location) -> list[str]:
    return [] if str(folder).endswith(":/") else sorted(storage_at(folder).sizes())


@contextmanager
def writing(path: Location) -> Iterator[Path]:
    """Yield a draft, which becomes `path` if all goes well."""
    try:
        with local_folder(path.parent) as folder, publishing(folder / path.name) as draft:
            yield draft
    except OSError as error:
        raise LayertapError(f"Cannot write {path}: {first_line(error)}. Make room, or choose another path.") from error


@contextmanager
def local_folder(folder: Location, last: str = "") -> Iterator[Path]:
    """Yield a folder to write into. If it is new and the writing fails, it is removed again.

    For a URL, yield a temporary folder, and upload its files afterwards.
    """
    if isinstance(folder, Path):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        except BaseException:
            if is_new:
                with suppress(OSError):  # it is not empty
                    folder.rmdir()
            raise
        return
    (drafts := storage_at(folder).drafts).mkdir(exist_ok=True)
    with guarded_draft(drafts / "result") as stand_in:
        stand_in.mkdir()
        yield stand_in
        upload(stand_in, folder, last)


def upload(folder: Path, url: Url, last: str = "") -> None:
    """Copy a folder's files. The one named `last` goes first and comes last, so that no mixture passes for whole."""
    storage = storage_at(url)
    try:
        storage.delete([last] if last else [])
        for file in sorted(folder.iterdir(), key=lambda file: file.name == last):
            storage.put(file.name, file)
    except LayertapError as error:
        kept = shutil.move(folder, Path(tempfile.mkdtemp(prefix="layertap-"), "result"))
        raise LayertapError(f"{error} Meanwhile, the result lies in {kept}.") from None
