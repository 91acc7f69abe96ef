"""Copy what a URL names to this machine. A corpus is read several times, and must not change meanwhile."""

import glob
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError
from .client import asking, connect
from .locations import Url, without_secrets


def download(url: Url, folder: Path, wanted: Callable[[str], object] = bool) -> dict[Path, str]:
    """A file, the matches of a glob, or a folder. Of a folder's files, only those with `wanted` names are fetched.

    Returns the copies of the file, matches or folder, each with its URL as it may be shown.
    """
    (client, path), shown = connect(url), without_secrets(url).rstrip("/")
    with asking(url, "read", expected=()):
        if url.startswith("http"):  # it has no folders, and its question mark is no wildcard
            client.get_file(path, str(copy := folder / "download"))
            return {copy: shown}
        is_pattern = glob.has_magic(path) and not client.exists(path)
        matches = client.glob(path, detail=True) if is_pattern else {path.rstrip("/"): client.info(path)}
        if not matches:
            raise InputError(f"{shown} matches nothing. Check the URL.")
        files: dict[str, None] = {}
        for match, found in matches.items():
            inside = client.find(match) if found["type"] == "directory" else None
            files |= dict.fromkeys([match] if inside is None else filter(wanted, inside))
            if inside is not None:
                _copy_of(match, folder).mkdir(parents=True, exist_ok=True)
        for file in files:
            _copy_of(file, folder).parent.mkdir(parents=True, exist_ok=True)
        list(ahead(lambda file: client.get_file(file, str(_copy_of(file, folder))), files, 8))
    return {
        _copy_of(one, folder): without_secrets(client.unstrip_protocol(one)) if is_pattern else shown
        for one in sorted(matches)
    }


def _copy_of(key: str, folder: Path) -> Path:
    """A key is any text, and may not lead out of the folder."""
    return folder.joinpath(*(name.replace("\\", "_") for name in PurePosixPath(key.lstrip("/")).parts if name != ".."))
