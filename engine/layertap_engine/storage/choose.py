"""The storage for a path or a URL."""

import os
from pathlib import Path

from .local import LocalStorage
from .locations import locate_output
from .protocol import Storage
from .remote import RemoteStorage


def storage_at(given: str | os.PathLike[str]) -> Storage:
    place = locate_output(given)
    return LocalStorage(place) if isinstance(place, Path) else RemoteStorage(place)
