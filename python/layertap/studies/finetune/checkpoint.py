"""The folder that fine-tuning writes. It appears whole; until then the best epoch so far lies beside it."""

import os
import shutil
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
        for folder, mark in ((self.path, RESULT), (self.draft, _UNFINISHED)):
            if not ((names := names_in(folder)) or (isinstance(folder, Path) and folder.is_file())):
                continue
            if mark not in names:
                raise InputError(f"{folder} exists, and finetune did not make it. Choose another -o.")
            if not overwrite:
                raise InputError(f"{folder} holds a checkpoint. Choose another -o, or replace it with --overwrite.")
        parent = next(parent for parent in self.draft.parents if parent.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write into {parent}. Choose another -o.")

    def keep(self, module: Any, source: Path) -> None:
        """Save the module in the draft, with the tokenizer of the folder `source`, which may be the draft itself."""
        try:
            shutil.rmtree(fresh := self.draft / "next", ignore_errors=True)
            fresh.mkdir(parents=True)
            (self.draft / _UNFINISHED).touch()
            module.save_pretrained(fresh)
            for name in _TOKENIZER:
                if (source / name).is_file():
                    shutil.copyfile(source / name, fresh / name)
            _move_over(fresh, self.draft)
        except Exception as error:  # safetensors has errors of its own for a full disk
            raise LayertapError(
                f"Cannot write {self.draft}: {first_line(error)}. Make room, or choose another -o."
            ) from error

    def finish(self, result: Finetuned) -> None:
        (self.draft / RESULT).write_text(to_json(result) + "\n")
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
    for pattern in ("config.json", *_TOKENIZER, "model*.safetensors", "model.safetensors.index.json"):
        for file in list(target.glob(pattern)):
            file.unlink()
    for file in sorted(source.iterdir(), key=lambda file: (file.name == "config.json", file.name != RESULT)):
        if file.name != _UNFINISHED:
            file.replace(target / file.name)
    shutil.rmtree(source)
