"""The back end for other architectures and for live modules. It calls the module's own forward pass, with padding."""

from typing import cast

import numpy as np

from layertap_engine.config.choices import BackendName
from layertap_engine.config.options import Options
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import TorchModule
from layertap_engine.system.errors import LayertapError
from layertap_engine.system.gpus import require_cuda_torch
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats
from layertap_kernels.pooling import pool
from .protocol import Abilities

TRANSFORMERS = Abilities("module", sites=("layer",))


class TransformersBackend:
    name: BackendName = "transformers"

    def __init__(self, model: Model, options: Options, gpu: int | None = None) -> None:
        import torch

        module = cast(TorchModule, model.module)
        if gpu is not None:
            require_cuda_torch(f"{model.card.name} runs through transformers")
            module.move(f"cuda:{gpu}")
        self._module, self._layers, self._maximum = module, options.layers, options.pool == "max"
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
            states = self._module.hidden_states(ids, types, mask)
        except torch.OutOfMemoryError:
            raise LayertapError(
                "The GPU ran out of memory. Free some, and run again: finished parts are kept."
            ) from None
        finally:
            torch.set_num_threads(self._usual_threads)
        packed = (states[layer].float().cpu().numpy()[mask] for layer in self._layers)
        return [pool(layer, batch.starts, batch.stops, maximum=self._maximum) for layer in packed]
