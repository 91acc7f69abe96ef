"""The folder that fine-tuning writes. It appears whole; until then a draft lies beside it, with the best epoch."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layertap.output.files import names_in, upload
from layertap.output.serialise import to_json
from layertap_engine.config.choices import PathLike
from layertap_engine.models.loading.hub import SENTENCEPIECE_FILES, TOKENIZER_FILES
from layertap_engine.storage.choose import storage_at
from layertap_engine.storage.locations import locate_output
from layertap_engine.system.errors import InputError, LayertapError, first_line
from .results import Finetuned

RESULT = "finetune.json"
_TOKENIZER = (*TOKENIZER_FILES, *SENTENCEPIECE_FILES, "special_tokens_map.json")
_UNFINISHED = "unfinished"
"""The file that marks a draft as ours."""


class CheckpointFolder:
    def __init__(self, output: PathLike, *, overwrite: bool) -> None:
        self.path = place.resolve() if isinstance(place := locate_output(output), Path) else place
        local = self.path if isinstance(self.path, Path) else storage_at(self.path).drafts
        self.draft = local.with_name(f"{local.name}.partial")
        self.state = self.draft / "training.pt"
        """What the run needs to go on. Whose it is can be told only once the data are read."""
        for folder, mark in ((self.path, RESULT), (self.draft, _UNFINISHED)):
            if not ((names := names_in(folder)) or (isinstance(folder, Path) and folder.is_file())):
                continue
            if mark not in names:
                raise InputError(f"{folder} exists, and finetune did not make it. Choose another -o.")
            if not (overwrite or (folder == self.draft and self.state.exists())):
                raise InputError(f"{folder} holds a checkpoint. Choose another -o, or replace it with --overwrite.")
        parent = next(parent for parent in self.draft.parents if parent.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write into {parent}. Choose another -o.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Into the draft."""
        try:
            self.draft.mkdir(parents=True, exist_ok=True)
            (self.draft / _UNFINISHED).touch()
            yield
        except Exception as error:  # safetensors and torch have errors of their own for a full disk
            raise LayertapError(
                f"Cannot write {self.draft}: {first_line(error)}. Make room, or choose another -o."
            ) from error

    def keep(self, module: Any, source: Path) -> None:
        """Save the module in the draft, with the tokenizer of the folder `source`, which may be the draft itself."""
        with self.writing():
            shutil.rmtree(fresh := self.draft / "next", ignore_errors=True)
            module.save_pretrained(fresh)
            for name in _TOKENIZER:
                if (source / name).is_file():
                    shutil.copyfile(source / name, fresh / name)
            _move_over(fresh, self.draft)

    def finish(self, result: Finetuned) -> None:
        with self.writing():
            (self.draft / RESULT).write_text(to_json(result) + "\n")
        for file in self.draft.glob(f"{self.state.stem}.*"):
            file.unlink()
        if isinstance(self.path, Path):
            self.path.mkdir(exist_ok=True)
            _move_over(self.draft, self.path)
        else:
            (self.draft / _UNFINISHED).unlink()
            storage_at(self.path).delete(_TOKENIZER)
            upload(self.draft, self.path, last="config.json")


def _move_over(source: Path, target: Path) -> None:
    """An earlier checkpoint's files go, and whatever else the user keeps in `target` stays.

    config.json goes first and comes last, so that nothing takes a mixture of the two for a model.
    """
    for pattern in (
        "config.json",
        *_TOKENIZER,
        "generation_config.json",
        "model*.safetensors",
        "model.safetensors.index.json",
    ):
        for file in list(target.glob(pattern)):
            file.unlink()
    for file in sorted(source.iterdir(), key=lambda file: (file.name == "config.json", file.name != RESULT)):
        if file.name != _UNFINISHED:
            file.replace(target / file.name)
    shutil.rmtree(source)
