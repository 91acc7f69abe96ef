"""Turn the files, folders and globs that a user names into a list of files."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from layertap_engine.config.choices import PathLike
from layertap_engine.system.errors import InputError, log
from .readers.formats import format_by_name

STANDARD_INPUT = Path("-")


def names_files(corpus: object) -> bool:
    """Whether a list holds paths and not texts: they all exist, or one is a `Path` or looks like a corpus's name."""
    if not (isinstance(corpus, list | tuple) and corpus and all(isinstance(one, str | os.PathLike) for one in corpus)):
        return False
    named = (
        not isinstance(one, str) or (" " not in one and "://" not in one and format_by_name(one)) for one in corpus
    )
    return any(named) or all(map(_exists, corpus))


def expand(paths: Iterable[PathLike]) -> Iterator[Path]:
    """In the order given. What one folder or glob holds is sorted by name."""
    for path in (Path(one).expanduser() for one in paths):
        if path == STANDARD_INPUT or _exists(path):
            matches = [path]
        elif not (matches := sorted(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
            raise InputError(f"{path!s:.200} does not exist. Check the path.")
        files = (file for match in matches for file in (_corpus_files(match) if match.is_dir() else [match]))
        yield from dict.fromkeys(files)  # `**` matches a folder and its files too


def _exists(path: PathLike) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path.exists raises for a name that is too long)


def _corpus_files(folder: Path) -> list[Path]:
    files = sorted(_walk(folder))
    known = [file for file in files if format_by_name(file.name)]
    if not known:
        raise InputError(f"{folder} holds no file of a known kind, such as .txt. Name the files themselves.")
    if others := [file for file in files if not format_by_name(file.name)]:
        log.warning("Passing over %d files of unknown kind in %s, such as %s.", len(others), folder, others[0].name)
    return known


def _walk(folder: Path) -> Iterator[Path]:
    """Leaves out hidden files, what `datasets` saves beside its rows, and stores, which may be this run's own."""
    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if {"manifest.json", "records"} <= names or any(folder.glob("tmp/layertap.*")):
        return
    if "dataset_info.json" in names:
        names -= {"dataset_info.json", "state.json"}
    for entry in (folder / name for name in names):
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink():
            yield from _walk(entry)
