"""Find a model's files, in a folder or on the Hugging Face hub, and identify the model by their contents."""

import functools
import glob
import hashlib
import json
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from layertap_engine.models.lora import ADAPTER, ADAPTER_WEIGHTS
from layertap_engine.system.errors import InputError, first_line
from layertap_engine.system.files import publish_text
from layertap_kernels.cache import cache_root

TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model")
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""The weights' file names, in order of preference. Either may be split into shards, which an index lists."""
_LOOKS_LIKE_PATH = re.compile(r"^[.~/]|^[A-Za-z]:|\\|/.*/")
"""A hub id has no leading dot, tilde or slash, no drive or backslash of Windows, and at most one slash."""
_SETTLED_NANOSECONDS = 3 * 10**9  # a file this new could change again within one tick of a coarse clock


def locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Return the model's folder, and its commit if it came from the hub. Only the files that are needed are fetched."""
    if (folder := Path(name).expanduser()).is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, and only hub models have revisions. Leave out --revision.")
        return folder, None
    if folder.exists() or _LOOKS_LIKE_PATH.search(name):
        raise InputError(f"The model {name} is not a folder. Give the folder that holds config.json, or a hub id.")
    for weights in WEIGHT_FILES:
        folder = fetch(name, revision, [*TOKENIZER_FILES, weights, f"{weights}.index.json", ADAPTER])
        revision = folder.name
        if (folder / weights).exists():
            break
        if (index := folder / f"{weights}.index.json").exists():
            fetch(name, revision, _shards(index))
            break
    if not any((folder / file).exists() for file in VOCABULARY_FILES):
        fetch(name, revision, [ADAPTER, *SENTENCEPIECE_FILES])
    with suppress(InputError):  # without a connection, a model that is cached without them must still run
        fetch(name, revision, ["special_tokens_map.json", "modules.json", CHAT_TEMPLATE])
    for weights in ADAPTER_WEIGHTS if (folder / ADAPTER).exists() else ():
        if (fetch(name, revision, [ADAPTER, weights]) / weights).exists():
            break
    return folder, revision


def adapter_files(folder: Path) -> list[Path]:
    """Return the weights and the settings of the adapter in a folder, or nothing if it has none."""
    if not (folder / ADAPTER).is_file():
        return []
    read_json(folder / ADAPTER)  # this explains a damaged file
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return [folder / name, folder / ADAPTER]
    raise InputError(f"{folder} has an {ADAPTER}, and no {ADAPTER_WEIGHTS[0]}. Save the adapter again.")


def base_of(adapter: Path) -> Path:
    """Return the folder of the model that an adapter applies to. That is its own folder, if full weights are there."""
    if any((adapter / f"{name}{suffix}").is_file() for name in WEIGHT_FILES for suffix in ("", ".index.json")):
        return adapter
    config = read_json(adapter / ADAPTER)
    remedy = f"Give its id or its folder as base_model_name_or_path in {adapter / ADAPTER}."
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"The adapter does not name its base model. {remedy}")
    try:
        base = locate(str(name), config.get("revision"))[0]
    except InputError as error:
        raise InputError(f"Cannot open {name}, the adapter's base model. {remedy} {error}") from error
    if (base / ADAPTER).is_file():
        raise InputError(f"The adapter's base model {name} has an adapter of its own. Merge that one first.")
    return base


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
    """Return the files that an index lists. A path that leads out of the model's folder is cut down to its name."""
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
    """Read a JSON object, or return an empty one if the file is missing."""
    return read_json(path) if path.is_file() else {}


def fetch(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Download some of a hub model's files, and return their folder. Without a connection, the cached commit
    is used.
    """
    from huggingface_hub import errors, snapshot_download

    patterns = list(map(glob.escape, ["config.json", *files]))  # one must exist, or the client complains
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_delayed_bar()))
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
def _delayed_bar() -> type:
    from tqdm.auto import tqdm

    class DelayedBar(tqdm):  # type: ignore[misc]
        """A progress bar that appears only after two seconds of waiting."""

        monitor_interval = 0  # otherwise tqdm starts a thread that never ends

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"delay": 2, "leave": False, "disable": None})

    return DelayedBar


def fingerprint(files: Iterable[Path]) -> str:
    """Return one digest of the names and the contents of the files."""
    listing = "".join(f"{_sha256(file)}  {file.name}\n" for file in sorted(files))
    return hashlib.sha256(listing.encode()).hexdigest()


def _sha256(path: Path) -> str:
    """Return a file's SHA-256. Hashing weights takes seconds, so the result is cached while the file is unchanged."""
    status = path.stat()
    identity = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cached = cache_root() / "hashes" / hashlib.sha256(repr(identity).encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{64}", digest_text := cached.read_text()):
            return digest_text
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            publish_text(cached, digest)
    return digest
