"""Get fsspec's client for a URL, and put its failures in the user's terms."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

from layertap_engine.system.errors import InputError, LayertapError
from .locations import Url, without_secrets

_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http", "gs": "gcs", "gcs": "gcs", "az": "abfs"}
"""Those of fsspec."""
_SILENT_SECONDS = 300


def connect(url: Url) -> tuple[Any, str]:
    """A client that remembers no listing, and the URL as that client names it."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = "Install layertap's s3 extra, or run" if _EXTRAS.get(scheme) == "s3" else "Run"
        raise InputError(
            f'{scheme}:// needs a client. {remedy}: pip install "fsspec[{_EXTRAS.get(scheme, scheme)}]"'
        ) from error
    except ValueError as error:
        raise InputError(f"{scheme}:// is no kind of URL that fsspec knows. Check it: Amazon's is s3://.") from error
    with asking(url, "reach"):
        settings = _for_the_web() if scheme in ("http", "https") else {}
        client, path = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **settings)
    return client, _quoted(path) if settings else path


def _for_the_web() -> dict[str, Any]:
    """aiohttp's defaults end a download after five minutes, ignore proxies, and break signatures by quoting anew."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}}


def _quoted(url: str) -> str:
    """Only what no URL may hold is quoted, such as a space. What is quoted already stays as it is."""
    parts, kept = urlsplit(url), "%/:?[]@!$&'()*+,;="
    host = parts.netloc if parts.netloc.isascii() else parts.netloc.encode("idna").decode()
    return urlunsplit((parts.scheme, host, quote(parts.path, kept), quote(parts.query, kept), ""))


@contextmanager
def asking(url: str, verb: str, expected: type[OSError] | tuple[()] = FileNotFoundError) -> Iterator[None]:
    """Only what is `expected` stays an OSError, so that a bad connection is never taken for a damaged store.

    The cause is not chained, since a traceback would show its URL whole.
    """
    try:
        yield
    except (LayertapError, MemoryError):
        raise
    except Exception as error:  # each client has kinds of its own
        if isinstance(error, expected):
            raise
        said = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        said = "it does not exist" if isinstance(error, FileNotFoundError) and "bucket" not in said else said
        failure = without_secrets(f"Cannot {verb} {url} ({said:.300}).")
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise InputError(f"{failure} Check the credentials, and what they may do there.") from None
        if isinstance(error, FileNotFoundError | ValueError | NotImplementedError) or "Invalid bucket" in said:
            raise InputError(f"{failure} Check the URL.") from None
        raise LayertapError(f"{failure} Check the connection, and run this again: finished parts are kept.") from None
