"""Check an output's path or URL before the work starts, and afterwards write the output whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from layertap_engine.config.choices import PathLike
from layertap_engine.storage.locations import Location, Url, locate_output
from layertap_engine.storage.storage import storage_at
from layertap_engine.store.layout import APPENDS, LABELS, MANIFEST, PART_FOLDERS
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.system.files import locked_draft, publishing


def check_output(output: PathLike, flag: str, suffixes: Sequence[str] = (), *, overwrite: bool) -> Location:
    """Return the location of an output file, or raise an `InputError` if it cannot or must not be written.

    `flag` is the option that named the file, for the messages. If `suffixes` are given, the name must end in one.
    """
    path = locate_output(output)
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} cannot write {path}. End its name with {' or '.join(suffixes)}.")
    if _is_folder(path):
        raise InputError(f"{path} is a folder, and {flag} writes a file. Give the file's name.")
    resolved = path.resolve() if isinstance(path, Path) else path
    if _belongs_to_a_store(resolved):
        raise InputError(f"{path} lies among a store's own files. Choose another {flag}.")
    exists = path.exists() if isinstance(path, Path) else storage_at(path.parent).exists(path.name)
    if exists and isinstance(path, Path) and not path.is_file():  # such as a device or a pipe
        raise InputError(f"{path} exists. Choose another {flag}.")
    if exists and not overwrite:
        raise InputError(f"{path} exists. Choose another {flag}, or replace it with --overwrite.")
    if isinstance(resolved, Path):
        folder = next(parent for parent in resolved.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write into {folder}. Choose another {flag}.")
    return path


def _is_folder(path: Location) -> bool:
    if isinstance(path, Path):
        return path.is_dir()
    is_bucket = path.count("/") < 3
    return is_bucket or bool(storage_at(path).sizes())


def _belongs_to_a_store(path: Location) -> bool:
    """Return whether the path is a store's manifest, or lies in one of the folders that a store manages."""
    if path.parent.name in (*PART_FOLDERS, APPENDS, LABELS) and MANIFEST in names_in(path.parent.parent):
        return True
    return path.name == MANIFEST and "rows" in names_in(path.parent)


def names_in(folder: Location) -> list[str]:
    """Return the sorted names in a folder. The parent of a bucket, such as `s3:/`, is taken to be empty."""
    return [] if str(folder).endswith(":/") else sorted(storage_at(folder).sizes())


@contextmanager
def writing(path: Location) -> Iterator[Path]:
    """Yield a temporary file to write, which becomes `path` if the block ends without an error."""
    try:
        with local_folder(path.parent) as folder, publishing(folder / path.name) as draft:
            yield draft
    except OSError as error:
        raise LayertapError(f"Cannot write {path}: {first_line(error)}. Make room, or choose another path.") from error


@contextmanager
def local_folder(folder: Location, last: str = "") -> Iterator[Path]:
    """Yield a local folder to write into. If it is new and the writing fails, it is removed again.

    For a URL, yield a temporary folder, and upload its files afterwards. See `upload` for `last`.
    """
    if isinstance(folder, Path):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        except BaseException:
            if is_new:
                with suppress(OSError):  # The folder stays if it is not empty.
                    folder.rmdir()
            raise
        return
    drafts = storage_at(folder).drafts
    drafts.mkdir(exist_ok=True)
    with locked_draft(drafts / "result") as temporary:
        temporary.mkdir()
        yield temporary
        upload(temporary, folder, last)


def upload(folder: Path, url: Url, last: str = "") -> None:
    """Upload a folder's files. If that fails, they are kept in a local folder that the error names.

    The file named `last` marks the folder as complete. It is deleted first and uploaded last, so that a mixture of old
    and new files never looks complete.
    """
    storage = storage_at(url)
    try:
        storage.delete([last] if last else [])
        for file in sorted(folder.iterdir(), key=lambda file: file.name == last):
            storage.put(file.name, file)
    except LayertapError as error:
        kept = shutil.move(folder, Path(tempfile.mkdtemp(prefix="layertap-"), "result"))
        raise LayertapError(f"{error} Meanwhile, the result lies in {kept}.") from None
