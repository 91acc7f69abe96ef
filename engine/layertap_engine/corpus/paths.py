"""Turn the files, folders, globs and URLs that a user names into a list of files."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from layertap_engine.config.choices import PathLike
from layertap_engine.storage.client import download
from layertap_engine.storage.locations import Url, is_url, locate, without_secrets
from layertap_engine.system.errors import InputError, log
from .readers.detect import format_by_name

STANDARD_INPUT = Path("-")
_SAVED_DICT, _SAVED_INFO = "dataset_dict.json", "dataset_info.json"
_METADATA = re.compile(
    r"(?i)(readme|licen[cs]e)([-_.].*)?|(copying|changelog|citation|notice|manifest|metadata)(\..*)?"
    r"|(dataset_(dict|infos?)|config|info|stats)\.json|~\$.*"
)


class CorpusFile(NamedTuple):
    """A file that is part of a corpus."""

    path: Path
    split: str | None = None
    """The split that the file belongs to, if it is part of a saved `DatasetDict`."""
    url: str | None = None
    """Where the file came from, if `path` is a downloaded copy."""


def is_list_of_paths(corpus: object) -> bool:
    """Return whether `corpus` is a list of paths, and not of texts.

    It is if all the items exist, or one is a `Path` or looks like the name of a corpus file. Texts may be web addresses
    too, so a URL counts only if every item exists or is the URL of a file of a known kind.
    """
    if not (isinstance(corpus, list | tuple) and corpus and all(isinstance(one, str | os.PathLike) for one in corpus)):
        return False
    named = (
        isinstance(one, os.PathLike | Url) or (" " not in one and "://" not in one and format_by_name(one))
        for one in corpus
    )
    return any(named) or all(_exists(one) or _is_corpus_url(one) for one in corpus)


def expand(paths: Iterable[PathLike], stack: ExitStack) -> Iterator[CorpusFile]:
    """Yield the files that the paths name, in the order given. The files of one folder or glob are sorted by name.

    Downloads last until the `stack` closes.
    """
    for path in map(locate, paths):
        urls: dict[Path, str] = {}
        if isinstance(path, Url):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="layertap-")))
            urls = download(path, folder, format_by_name)
            matches, path = list(urls), Url(without_secrets(path))
        elif path == STANDARD_INPUT or _exists(path):
            matches = [path]
        elif not (matches := sorted(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
            raise InputError(f"{path!s:.200} does not exist. Check the path.")
        if saved := next((one for one in matches if one.name in (_SAVED_DICT, _SAVED_INFO)), None):
            shown = Url(urls[saved]) if urls else saved
            raise InputError(f"{shown} describes a saved dataset, and holds no text. Give its folder, {shown.parent}.")
        strays = (one for one in matches if str(urls.get(one, one)) != str(path) and _METADATA.fullmatch(one.name))
        if stray := next(strays, None):
            raise InputError(
                f"{path} matches {stray.name}, which is no part of a corpus. Give the folder, or a closer pattern."
            )
        files = (file for match in matches for file in _files_of(match, urls.get(match)))
        yield from dict.fromkeys(files)  # `**` matches a folder and its files too


def _is_corpus_url(text: str) -> bool:
    """Return whether `text` is a URL in object storage, or the web address of a file of a known kind."""
    return (
        is_url(text) and " " not in text and bool(format_by_name(Url(text).name) or not text.lower().startswith("http"))
    )


def _files_of(match: Path, url: str | None) -> list[CorpusFile]:
    if not match.is_dir():
        return [CorpusFile(match, url=url)]
    files = _corpus_files(match, url or str(match))
    return [one._replace(url=f"{url}/{one.path.relative_to(match).as_posix()}") for one in files] if url else files


def _exists(path: PathLike) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path.exists raises for a name that is too long)


def _corpus_files(folder: Path, name: str) -> list[CorpusFile]:
    """Return a folder's files of known kinds, and warn of the rest.

    Workbooks count only if there is nothing else, since one among other files is seldom part of the corpus.
    """
    files = list(_walk(folder))
    formats = {file: format_by_name(file.path.name) for file in files if not _METADATA.fullmatch(file.path.name)}
    known = [file for file, kind in formats.items() if kind not in (None, "xlsx")] or list(filter(formats.get, formats))
    if not known:
        raise InputError(f"{name} holds no file of a known kind, such as .txt. Name the files themselves.")
    if others := sorted({*files} - {*known}, key=lambda file: file.path):
        log.warning(
            "Passing over %d files in %s that do not look like corpus text, such as %s. Name any that you want.",
            len(others),
            name,
            others[0].path.name,
        )
    return known


def _walk(folder: Path) -> Iterator[CorpusFile]:
    """Yield a folder's files, sorted by name.

    Hidden files are left out, and so are stores, which may be this run's own.
    """
    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if {"manifest.json", "records"} <= names or any(folder.glob("tmp/layertap.*")):
        return
    if _SAVED_DICT in names:
        for split in _listed(folder / _SAVED_DICT, "splits"):
            yield from (CorpusFile(path, split.name) for path in _listed(split / "state.json", "_data_files"))
    elif {_SAVED_INFO, "state.json"} <= names:  # its folder may hold cached copies too
        yield from map(CorpusFile, _listed(folder / "state.json", "_data_files"))
    else:
        for entry in (folder / name for name in sorted(names)):
            if not entry.is_dir():
                yield CorpusFile(entry)
            elif not entry.is_symlink():
                yield from _walk(entry)


def _listed(file: Path, key: str) -> list[Path]:
    """Return the paths that one of the `datasets` library's JSON files lists under `key`. They lie beside that file."""
    try:
        items: Any = json.loads(file.read_bytes())[key]
        paths = [file.with_name(item["filename"] if isinstance(item, dict) else item) for item in items]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is missing or damaged. Save the dataset again, or name its .arrow files.") from error
    if lost := next((path for path in paths if not _exists(path)), None):
        raise InputError(
            f"{file} lists {lost.name}, which is missing. Save the dataset again, or name its .arrow files."
        )
    return paths
