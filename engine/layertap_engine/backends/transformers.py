"""The back end for other architectures and for live modules. It calls the module's own forward pass, with padding."""

import math
from typing import Any, cast

import numpy as np

from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import SCORE
from layertap_engine.config.options import Options
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import TorchModule
from layertap_engine.system.errors import LayertapError
from layertap_engine.system.gpus import require_cuda_torch
from layertap_engine.tokenize.batch import PackedBatch
from layertap_engine.tokenize.scoring import token_classes
from layertap_kernels.arrays import Bools, Floats
from layertap_kernels.pooling import pool
from .protocol import Abilities

TRANSFORMERS = Abilities("module", sites=("layer", SCORE), uses_torch=True)
_SPANS_AT_ONCE = 128
"""Scores are taken from the logits for so many tokens at a time, so that the logits are never copied whole."""


class TransformersBackend:
    name: BackendName = "transformers"

    def __init__(self, model: Model, options: Options, gpu: int | None = None) -> None:
        import torch

        module = cast(TorchModule, model.module)
        if options.is_scoring:
            module = cast(TorchModule, module.with_head(causal=model.causal))
        if gpu is not None:
            require_cuda_torch(f"{model.card.name} runs through transformers")
            module.move(f"cuda:{gpu}")
        self._module, self._layers, self._maximum = module, options.layers, options.pool == "max"
        self._tokenizer = model.tokenizer
        self._classes: Any = None
        self._usual_threads = torch.get_num_threads()
        on_cpu = 1024 if module.live else 256
        self.batch_tokens = self.least_tokens = 4096 if module.device.type == "cuda" else on_cpu

    def run(self, batch: PackedBatch) -> list[Floats]:
        import torch

        lengths = np.diff(batch.offsets)
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids, types = np.zeros((2, *mask.shape), np.int64)
        ids[mask], types[mask] = batch.ids, batch.segments
        # A live module runs one batch at a time, as its hooks expect, on torch's own threads.
        torch.set_num_threads(self._usual_threads if self._module.live else 1)
        try:
            if batch.targets is not None:
                return [self._scores(self._module.logits(ids, types, mask), mask, batch)]
            states = self._module.hidden_states(ids, types, mask)
        except torch.OutOfMemoryError:
            raise LayertapError(
                "The GPU ran out of memory. Free some, and run again: finished parts are kept."
            ) from None
        finally:
            torch.set_num_threads(self._usual_threads)
        packed = (states[layer].float().cpu().numpy()[mask] for layer in self._layers)
        return [pool(layer, batch.starts, batch.stops, maximum=self._maximum) for layer in packed]

    def _scores(self, logits: Any, mask: Bools, batch: PackedBatch) -> Floats:
        """Return the `SCORE_COLUMNS` of each span."""
        import torch

        if self._classes is None:
            self._classes = torch.tensor(token_classes(self._tokenizer, logits.shape[-1]), device=logits.device)
        inputs, places = (torch.tensor(axis[batch.starts], device=logits.device) for axis in mask.nonzero())
        targets, scores = torch.tensor(batch.targets, device=logits.device), []
        for spans in torch.arange(len(targets), device=logits.device).split(_SPANS_AT_ONCE):
            logs = logits[inputs[spans], places[spans]].float().log_softmax(dim=1)
            of_targets = logs.gather(1, targets[spans, None])[:, 0]
            of_classes = (logs.masked_fill(members == 0, -math.inf).logsumexp(dim=1) for members in self._classes[1:])
            scores.append(torch.stack([of_targets, *of_classes], dim=1))
        return np.asarray(torch.cat(scores).cpu().numpy() / np.float32(-math.log(2)))
