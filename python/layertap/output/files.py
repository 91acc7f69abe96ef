"""Check a result's path before the work is done, and write it whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from layertap_engine.config.choices import PathLike
from layertap_engine.store.folder import FOLDERS, MANIFEST
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.system.publish import publishing


def check_output(output: PathLike, flag: str, suffixes: Sequence[str] = (), *, overwrite: bool) -> Path:
    path = Path(output).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} cannot write {path}. End its name with {' or '.join(suffixes)}.")
    if path.is_dir():
        raise InputError(f"{path} is a folder, and {flag} writes a file. Give the file's name.")
    real = path.resolve()
    inside = real.parent.name in FOLDERS and (real.parent.parent / MANIFEST).exists()
    if inside or (real.name == MANIFEST and (real.parent / "rows").is_dir()):
        raise InputError(f"{path} lies among a store's own files. Choose another {flag}.")
    if path.exists() and not (overwrite and path.is_file()):
        remedy = f"Choose another {flag}" + (", or replace it with --overwrite." if path.is_file() else ".")
        raise InputError(f"{path} exists. {remedy}")
    folder = next(parent for parent in real.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write into {folder}. Choose another {flag}.")
    return path


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft, which becomes `path` if all goes well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with publishing(path) as draft:
            yield draft
    except OSError as error:
        raise LayertapError(f"Cannot write {path}: {first_line(error)}. Make room, or choose another path.") from error
