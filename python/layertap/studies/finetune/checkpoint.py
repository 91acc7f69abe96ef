"""The folder that fine-tuning writes.

During training, the best epoch so far is kept in a draft folder beside it, FOLDER.partial. The draft's files are moved
into place when the run has finished, so the folder never holds an unfinished model.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layertap.output.files import names_in, upload
from layertap.output.results import to_json
from layertap_engine.config.choices import PathLike
from layertap_engine.models.loading.hub import SENTENCEPIECE_FILES, TOKENIZER_FILES
from layertap_engine.storage.locations import Location, locate_output
from layertap_engine.storage.storage import storage_at
from layertap_engine.system.errors import InputError, LayertapError, first_line
from .results import Finetuned

_RESULT_FILE = "finetune.json"
"""The file that holds the result. It also marks a folder as a checkpoint that `finetune` made."""
_DRAFT_MARKER = "unfinished"
"""The empty file that marks a folder as a draft that `finetune` made."""
_TOKENIZER_FILES = (*TOKENIZER_FILES, *SENTENCEPIECE_FILES, "special_tokens_map.json")
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


class CheckpointFolder:
    """The output folder and its draft. Creating this object checks that both can be written, and writes nothing."""

    def __init__(self, output: PathLike, *, overwrite: bool) -> None:
        location = locate_output(output)
        self.path = location.resolve() if isinstance(location, Path) else location
        local = self.path if isinstance(self.path, Path) else storage_at(self.path).drafts
        self.draft = local.with_name(f"{local.name}.partial")
        self.state_path = self.draft / "training.pt"
        """The file from which an interrupted run resumes."""

        _check_replaceable(self.path, _RESULT_FILE, allowed=overwrite)
        # A draft with a state file may be this very run's. That can be told only once the data have been read.
        _check_replaceable(self.draft, _DRAFT_MARKER, allowed=overwrite or self.state_path.exists())
        parent = next(parent for parent in self.draft.parents if parent.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write into {parent}. Choose another -o.")

    @contextmanager
    def writing_draft(self) -> Iterator[None]:
        """Create the draft if it is missing, and report any failure inside the block as a failure to write it."""
        try:
            self.draft.mkdir(parents=True, exist_ok=True)
            (self.draft / _DRAFT_MARKER).touch()
            yield
        except Exception as error:  # safetensors and torch have errors of their own for a full disk
            raise LayertapError(
                f"Cannot write {self.draft}: {first_line(error)}. Make room, or choose another -o."
            ) from error

    def save_model(self, module: Any, tokenizer_folder: Path) -> None:
        """Save the module in the draft, with a copy of the tokenizer. The tokenizer may come from the draft itself."""
        with self.writing_draft():
            staging = self.draft / "next"
            shutil.rmtree(staging, ignore_errors=True)
            module.save_pretrained(staging)
            for name in _TOKENIZER_FILES:
                if (tokenizer_folder / name).is_file():
                    shutil.copyfile(tokenizer_folder / name, staging / name)
            _replace_checkpoint(staging, self.draft)

    def finish(self, result: Finetuned) -> None:
        """Add the result to the draft, delete the training state, and move the draft into place."""
        with self.writing_draft():
            (self.draft / _RESULT_FILE).write_text(to_json(result) + "\n")
        for file in self.draft.glob(f"{self.state_path.stem}.*"):
            file.unlink()
        if isinstance(self.path, Path):
            self.path.mkdir(exist_ok=True)
            _replace_checkpoint(self.draft, self.path)
        else:
            (self.draft / _DRAFT_MARKER).unlink()
            storage_at(self.path).delete(_TOKENIZER_FILES)
            upload(self.draft, self.path, last="config.json")


def _check_replaceable(folder: Location, marker: str, *, allowed: bool) -> None:
    """Refuse a folder that holds anything, unless it has the `marker` file and replacing it is `allowed`."""
    names = names_in(folder)
    is_file = isinstance(folder, Path) and folder.is_file()
    if not names and not is_file:
        return
    if marker not in names:
        raise InputError(f"{folder} exists, and finetune did not make it. Choose another -o.")
    if not allowed:
        raise InputError(f"{folder} holds a checkpoint. Choose another -o, or replace it with --overwrite.")


def _replace_checkpoint(source: Path, target: Path) -> None:
    """Move the checkpoint in `source` into `target`, in place of the one there. The user's other files stay.

    config.json is deleted first and moved last, so that no program takes a mixture of the two for a model.
    """
    for pattern in ("config.json", *_TOKENIZER_FILES, "generation_config.json", *_WEIGHT_FILES):
        for file in list(target.glob(pattern)):
            file.unlink()
    # The result is moved first, since it marks the folder as one that --overwrite may replace.
    for file in sorted(source.iterdir(), key=lambda file: (file.name == "config.json", file.name != _RESULT_FILE)):
        if file.name != _DRAFT_MARKER:
            file.replace(target / file.name)
    shutil.rmtree(source)
