"""Apply Windows's rule on Linux, that a file cannot be deleted, renamed or replaced while it is open or mapped."""

import errno
import os
from contextlib import suppress
from pathlib import Path


def files_in_use():
    """Return the paths that this process has open or mapped. Locks are left out, since filelock allows for the rule."""
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            paths.add(str(descriptor.readlink()))
    return {path for path in paths if not path.endswith(".lock")}


def enforce(monkeypatch):
    """Make the functions of `os` follow the rule. Returns a list, to which each path that they refuse is added."""
    refused = []

    def guarded(function):
        def call(*paths, **keywords):
            folder = "" if keywords.get("dir_fd") is None else f"/proc/self/fd/{keywords['dir_fd']}"
            in_use = files_in_use()
            for path in (Path(folder, path).resolve() for path in paths):
                if any(f"{one}/".startswith(f"{path}/") for one in in_use):
                    refused.append(path)
                    raise PermissionError(errno.EACCES, "The file is in use", str(path))
            return function(*paths, **keywords)

        return call

    for name in ("unlink", "remove", "rename", "replace"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return refused
