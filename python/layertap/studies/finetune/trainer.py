"""The training loop. Importing this needs torch and transformers."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from layertap.analysis.training import length_batches
from layertap_engine.models.loading.hub import read_json
from layertap_engine.models.loading.load import ABLATED_KEY
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_kernels.arrays import Floats, Ints
from .results import Scores
from .task import IGNORED, Encoded, Task, Window

_WARM_UP, _DECAY, _CLIP = 0.1, 0.01, 1.0


def load_with_head(folder: Path, name: str, task: Task, *, positioned: bool) -> Any:
    """Without positions, their table is zero and frozen. So the checkpoint runs that way in any program."""
    labels = dict(enumerate(task.classes))
    try:
        module = getattr(transformers, task.head).from_pretrained(
            folder,
            id2label=labels,
            label2id={label: number for number, label in labels.items()},
            ignore_mismatched_sizes=True,  # a head for another number of labels starts anew
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"Cannot load {name} for {task.name}: {first_line(error)[:200]}. Use another model."
        ) from error
    config, saved = module.config, read_json(folder / "config.json")
    trained = any(name.endswith(task.head.removeprefix("AutoModel")) for name in saved.get("architectures") or ())
    names = saved.get("id2label") or {}
    if trained and task.name != "answering" and names != {str(number): label for number, label in labels.items()}:
        for part in set(module.modules()) - set(module.base_model.modules()):
            if isinstance(part, torch.nn.Linear) and part.out_features == len(labels):
                part.reset_parameters()  # it has as many labels, but others
    if getattr(config, "pad_token_id", None) is None:  # GPT-2 finds a text's last token by it
        config.pad_token_id = config.eos_token_id
    vars(config).pop(ABLATED_KEY, None)
    if not positioned:
        setattr(config, ABLATED_KEY, ["position"])
        for path, part in module.named_modules():
            if path.endswith((".position_embeddings", ".wpe")):
                part.weight.requires_grad_(False).zero_()
    return module


class Trainer:
    """AdamW, with a linear warm-up and then a linear fall to zero."""

    def __init__(self, module: Any, task: Task, epochs: int, size: int, rate: float, seed: int, device: str) -> None:
        self._module, self._task, self._size, self._device = module.to(device), task, size, device
        self._chance = np.random.default_rng(seed)
        self._windows = [one for one in task.splits[0].windows if len(one.ids) and np.any(one.labels != IGNORED)]
        self.steps = epochs * math.ceil(len(self._windows) / size)
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        groups = [
            {"params": [one for one in weights if (one.ndim > 1) == matrices], "weight_decay": _DECAY * matrices}
            for matrices in (True, False)
        ]
        self._optimiser = torch.optim.AdamW(groups, rate, fused=True)
        warm = max(1.0, _WARM_UP * self.steps)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimiser, lambda step: min((step + 1) / warm, (self.steps - step) / max(1.0, self.steps - warm), 1.0)
        )

    def epoch(self, tick: Callable[[float], None]) -> float:
        """Returns the mean loss. `tick` is called with each step's."""
        self._module.train()
        losses = []
        for batch in length_batches(_lengths(self._windows), self._size, self._chance):
            windows = [self._windows[at] for at in batch]
            logits, labels = self._logits(windows), [window.labels for window in windows]
            targets = _padded(labels, IGNORED) if self._task.name == "tagging" else np.array(labels)
            scores = logits.transpose(1, 2) if self._task.name == "tagging" else logits  # classes come second
            loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(targets).to(self._device))
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise LayertapError("The loss is no longer finite. Lower --learning-rate.")
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._module.parameters(), _CLIP)
            self._optimiser.step()
            self._schedule.step()
            self._optimiser.zero_grad()
            tick(losses[-1])
        return float(np.mean(losses))

    def score(self, split: Encoded) -> Scores:
        self._module.eval()
        logits: dict[int, Floats] = {}
        with torch.no_grad():
            for batch in length_batches(_lengths(split.windows), self._size):
                logits.update(zip(batch, self._logits([split.windows[at] for at in batch]).cpu().numpy(), strict=True))
        return split.score([logits[at] for at in range(len(split.windows))])

    def _logits(self, windows: Sequence[Window]) -> Any:
        """(windows, classes), (windows, tokens, classes), or for an answer's start and end (windows, tokens, 2)."""
        config = self._module.config
        given = {"input_ids": _padded([window.ids for window in windows], config.pad_token_id or 0)}
        given["attention_mask"] = _padded([np.ones(max(1, len(window.ids)), np.int64) for window in windows], 0)
        if getattr(config, "type_vocab_size", 0) > 1:
            given["token_type_ids"] = _padded([window.types for window in windows], 0)
        tensors = {name: torch.from_numpy(values).to(self._device) for name, values in given.items()}
        output = self._module(**tensors)
        if self._task.name != "answering":
            return output.logits
        logits = torch.stack([output.start_logits, output.end_logits], dim=2)
        return logits.masked_fill(tensors["attention_mask"][:, :, None] == 0, -math.inf)


def _lengths(windows: Sequence[Window]) -> Ints:
    return np.array([len(window.ids) for window in windows])


def _padded(rows: Sequence[Ints], filler: int) -> Ints:
    out = np.full((len(rows), max(1, *map(len, rows))), filler, np.int64)
    for row, values in zip(out, rows, strict=True):
        row[: len(values)] = values
    return out
