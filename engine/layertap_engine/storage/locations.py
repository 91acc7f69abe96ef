"""Tell URLs from paths, and keep the secrets in a URL out of messages and stores."""

import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from layertap_engine.system.errors import InputError

_SCHEME = re.compile(r"(?i)[a-z][a-z0-9+.-]+(?=://)")
_ONE_SLASH_URL = re.compile(r"(?i)(s3a?|gc?s|az|abfss?|hf|https?):[/\\]")
_SCHEMES_WITH_LOGINS = ("http", "https", "ftp", "sftp", "ssh", "smb")
_LOGIN = re.compile(r"(?i)(?:(?<=http://)|(?<=https://))[^/\s]*@|(?<=://)[^/\s:]*:(?!\d+/)[^\s@]*@")
_QUERY = re.compile(r"(?i)(https?://[^\s?#]*)[?#][^\s'\"]*")


class Url(str):
    """A URL, with the few members of `Path` that are needed to name a file."""

    @property
    def name(self) -> str:
        return without_secrets(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        return Url(self.rpartition("/")[0])

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")


Location = Path | Url


def is_url(given: object) -> bool:
    return isinstance(given, str) and bool(_SCHEME.match(given))


def locate(given: str | os.PathLike[str]) -> Location:
    """Return the path or the URL of an input. A web address may have a login or a signature."""
    text = os.fspath(given)
    found = _SCHEME.match(text)
    if not found:
        if _ONE_SLASH_URL.match(text) and not os.path.exists(text):  # noqa: PTH110  (Path raises on long names)
            raise InputError(
                f"{text.partition(':')[0]}:/... looks like a URL that has lost a slash, as happens in a pathlib.Path. "
                "Give it as a string, with ://."
            )
        return Path(text).expanduser()
    scheme = found[0].lower()
    if scheme == "file":
        return _file_path(text)
    if scheme not in _SCHEMES_WITH_LOGINS:
        _refuse_secrets(text)
    return Url(scheme + text[len(scheme) :])


def _file_path(url: str) -> Path:
    """Return the path that a file:// URL names. On Windows, that may be on a drive or on another host."""
    path = re.sub(r"(?i)^localhost(?=/)", "", unquote(url.partition("://")[2]))
    if drive := re.match(r"/?([A-Za-z]:([/\\].*)?)$", path):
        return Path(drive[1])
    if not path.startswith("/") and os.name != "nt":
        raise InputError(f"{url} names the host {path.partition('/')[0]}. For a file here, write file:///path.")
    return Path(path if path.startswith("/") else f"//{path}")


def locate_output(given: str | os.PathLike[str]) -> Location:
    """Return the path or the URL of a store or a result. It is shown and recorded, so it must hold no secret."""
    place = locate(given)
    if isinstance(place, Path):
        return place
    _refuse_secrets(place)
    if not place.partition("://")[2].strip("/") and not place.startswith("memory"):
        raise InputError(f"{place} names nothing. Write it as in s3://bucket/name.")
    return Url(place.rstrip("/"))


def without_secrets(text: str) -> str:
    """Remove the login from each URL in a text, and the query from each web address."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def _refuse_secrets(url: str) -> None:
    if without_secrets(url) != url:
        raise InputError(
            f"{without_secrets(url)} is given with a login or a signature. Leave that out, and set the credentials "
            "as its client expects them, such as in AWS_PROFILE."
        )
