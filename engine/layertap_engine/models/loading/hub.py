"""Find a model's files, in a folder or on the Hugging Face hub."""

import functools
import glob
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from layertap_engine.system.errors import InputError, first_line

TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model")
CHAT_TEMPLATE, ADAPTER = "chat_template.jinja", "adapter_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Either may be split into shards, which an index lists."""


def locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """The model's folder, and the commit that it holds if it came from the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, and only hub models have revisions. Leave out --revision.")
        return folder, None
    if folder.exists() or name.startswith((".", "~", os.sep)) or name.count("/") > 1:
        raise InputError(f"The model {name} is not a folder. Give the folder that holds config.json, or a hub id.")
    for weights in WEIGHT_FILES:
        folder = fetch(name, revision, [*TOKENIZER_FILES, weights, f"{weights}.index.json"])
        revision = folder.name
        if (folder / weights).exists():
            break
        if (index := folder / f"{weights}.index.json").exists():
            fetch(name, revision, _shards(index))
            break
    if not any((folder / file).exists() for file in ("tokenizer.json", "vocab.txt", "vocab.json")):
        fetch(name, revision, SENTENCEPIECE_FILES)
    with suppress(InputError):  # without a connection, a model that is cached without them must still run
        fetch(name, revision, ["special_tokens_map.json", "modules.json", CHAT_TEMPLATE, ADAPTER])
    return folder, revision


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file() and (shards := _shards(index)):
            if missing := [shard for shard in shards if not (folder / shard).is_file()]:
                raise InputError(f"{folder} lacks the shard {missing[0]}. Save or download the model again.")
            return [folder / shard for shard in shards]
    raise InputError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}. Save the model with save_pretrained.")


def _shards(index: Path) -> list[str]:
    """None lies outside the model's folder."""
    paths = map(PurePosixPath, map(str, read_json(index).get("weight_map", {}).values()))
    return sorted({path.name if path.is_absolute() or ".." in path.parts else str(path) for path in paths})


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save or download the model again.") from error
    if not isinstance(content, kind):
        raise InputError(
            f"{path} does not hold a JSON {'object' if kind is dict else 'list'}. Save or download the model again."
        )
    return content


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def fetch(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Asks the hub which commit is current, and falls back on the cached one when the hub cannot be reached."""
    from huggingface_hub import errors, snapshot_download

    patterns = list(map(glob.escape, ["config.json", *files]))  # one must exist, or the client complains
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_late_bar()))
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {name} is gated. Accept its licence at https://huggingface.co/{name}, and run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"The model {name} has no revision {revision}. Check --revision.") from error
    except (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"Cannot find the model {name}{at} in a folder, in the cache or on the Hugging Face hub. "
            "Check the name and the connection; for a private model, run `hf auth login`."
        ) from error


@functools.cache
def _late_bar() -> type:
    from tqdm.auto import tqdm

    class LateBar(tqdm):  # type: ignore[misc]
        """Appears only when there is something to wait for."""

        monitor_interval = 0  # otherwise tqdm starts a thread that never ends

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"delay": 2, "leave": False, "disable": None})

    return LateBar
