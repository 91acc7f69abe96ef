"""Find a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from layertap_engine.errors import InputError, first_line

_FILES = [
    "config.json",
    "model.safetensors",
    "added_tokens.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
]


def locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """The model's folder, and the commit that it holds if it came from the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, and only hub models have revisions. Leave out --revision.")
        return folder, None
    if folder.exists() or name.startswith((".", "~", os.sep)) or name.count("/") > 1:
        raise InputError(f"The model {name} is not a folder. Give the folder that holds config.json, or a hub id.")
    folder = _download(name, revision)
    return folder, folder.name


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save or download the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Save or download the model again.")
    return content


def _download(name: str, revision: str | None) -> Path:
    """Asks the hub which commit is current, and falls back on the cached one when the hub cannot be reached."""
    from huggingface_hub import errors, snapshot_download
    from tqdm.auto import tqdm

    class LateBar(tqdm):  # type: ignore[misc]
        """Appears only when there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"delay": 2, "leave": False, "disable": None})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=_FILES, tqdm_class=LateBar))
    except errors.RevisionNotFoundError as error:
        raise InputError(f"The model {name} has no revision {revision}. Check --revision.") from error
    except (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"Cannot find the model {name}{at} in a folder, in the cache or on the Hugging Face hub. "
            "Check the name and the connection; for a private model, run `hf auth login`."
        ) from error
