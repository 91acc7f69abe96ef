"""Use fsspec's clients: connect to a URL, explain their errors, and download inputs."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, LayertapError
from .locations import Url, without_secrets

_FSSPEC_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http", "gs": "gcs", "gcs": "gcs", "az": "abfs"}
"""The extra of fsspec that installs the client for each scheme."""
_SILENT_SECONDS = 300
"""A web request fails if the server sends nothing for this long."""
_DOWNLOADS_AT_ONCE = 8


def connect(url: Url) -> tuple[Any, str]:
    """Return a new client that caches no listings, and the path by which that client knows the URL."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        extra = _FSSPEC_EXTRAS.get(scheme, scheme)
        remedy = "Install layertap's s3 extra, or run" if extra == "s3" else "Run"
        raise InputError(f'{scheme}:// needs a client. {remedy}: pip install "fsspec[{extra}]"') from error
    except ValueError as error:
        raise InputError(f"{scheme}:// is no kind of URL that fsspec knows. Check it: Amazon's is s3://.") from error
    is_web = scheme in ("http", "https")
    with explaining_errors(url, "reach"):
        settings = _web_settings() if is_web else {}
        client, path = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **settings)
    return client, _quote_url(path) if is_web else path


def _web_settings() -> dict[str, Any]:
    """Return the settings for the HTTP client.

    By default, aiohttp ends a download after five minutes, ignores proxies, and breaks signatures by requoting them.
    """
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}}


def _quote_url(url: str) -> str:
    """Quote the characters that no URL may hold, such as spaces. What is already quoted stays as it is."""
    parts = urlsplit(url)
    safe = "%/:?[]@!$&'()*+,;="
    host = parts.netloc if parts.netloc.isascii() else parts.netloc.encode("idna").decode()
    return urlunsplit((parts.scheme, host, quote(parts.path, safe), quote(parts.query, safe), ""))


@contextmanager
def explaining_errors(url: str, verb: str, expected: type[OSError] | tuple[()] = FileNotFoundError) -> Iterator[None]:
    """Turn a client's errors into ours, which say "Cannot VERB URL" and give a remedy.

    Only an `expected` error stays an OSError, so that a bad connection is never mistaken for a damaged store. The cause
    is not chained, since its traceback would show the secrets in the URL.
    """
    try:
        yield
    except (LayertapError, MemoryError):
        raise
    except Exception as error:  # each client has exception classes of its own
        if isinstance(error, expected):
            raise
        lines = str(error).strip().splitlines()
        reason = lines[0].rstrip(".") if lines else type(error).__name__
        if isinstance(error, FileNotFoundError) and "bucket" not in reason:
            reason = "it does not exist"
        failure = without_secrets(f"Cannot {verb} {url} ({reason:.300}).")
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise InputError(f"{failure} Check the credentials, and what they may do there.") from None
        if isinstance(error, FileNotFoundError | ValueError | NotImplementedError) or "Invalid bucket" in reason:
            raise InputError(f"{failure} Check the URL.") from None
        raise LayertapError(f"{failure} Check the connection, and run this again: finished parts are kept.") from None


def download(url: Url, folder: Path, wanted: Callable[[str], object] = bool) -> dict[Path, str]:
    """Copy a file, a folder or the matches of a glob into `folder`. Inside a folder, only `wanted` names are copied.

    An input is copied because it is read several times, and must not change meanwhile. The result maps the local copy
    of the file, the folder or each match to its URL, without any secrets.
    """
    client, path = connect(url)
    public_url = without_secrets(url).rstrip("/")
    with explaining_errors(url, "read", expected=()):
        if url.startswith("http"):  # a web address is never a folder, and its question mark is not a wildcard
            copy = folder / "download"
            client.get_file(path, str(copy))
            return {copy: public_url}
        is_pattern = glob.has_magic(path) and not client.exists(path)
        matches = client.glob(path, detail=True) if is_pattern else {path.rstrip("/"): client.info(path)}
        if not matches:
            raise InputError(f"{public_url} matches nothing. Check the URL.")
        keys: list[str] = []
        for match, details in matches.items():
            if details["type"] == "directory":
                keys += filter(wanted, client.find(match))
                _local_path(match, folder).mkdir(parents=True, exist_ok=True)
            else:
                keys.append(match)
        copies = {key: _local_path(key, folder) for key in keys}
        for copy in copies.values():
            copy.parent.mkdir(parents=True, exist_ok=True)
        list(map_ahead(lambda key: client.get_file(key, str(copies[key])), copies, _DOWNLOADS_AT_ONCE))
    return {
        _local_path(match, folder): without_secrets(client.unstrip_protocol(match)) if is_pattern else public_url
        for match in sorted(matches)
    }


def _local_path(key: str, folder: Path) -> Path:
    """Return the path for an object's copy. A key can be any text, so whatever leads out of `folder` is removed."""
    names = PurePosixPath(key.lstrip("/")).parts
    return folder.joinpath(*(name.replace("\\", "_") for name in names if name != ".."))
