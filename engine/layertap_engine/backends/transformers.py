"""The back end for any other architecture, and for a live module: its own forward pass, on padded batches."""

from collections.abc import Sequence

import numpy as np

from layertap_engine.errors import LayertapError
from layertap_engine.models.torch_module import TorchModule
from layertap_engine.tokenize.batch import Batch
from layertap_kernels.arrays import Floats
from layertap_kernels.pooling import pool


class TransformersBackend:
    name = "transformers"

    def __init__(self, module: TorchModule, layers: Sequence[int], *, maximum: bool) -> None:
        import torch

        self._module, self._layers, self._maximum = module, layers, maximum
        self._usual_threads = torch.get_num_threads()
        self.batch_tokens = 4096 if module.device.type == "cuda" else 1024 if module.lent else 256

    def run(self, batch: Batch) -> list[Floats]:
        import torch

        lengths = np.diff(batch.offsets)
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids, types = np.zeros((2, *mask.shape), np.int64)
        ids[mask], types[mask] = batch.ids, batch.segments
        # A lent module runs one batch at a time, as its hooks expect, on torch's own threads.
        torch.set_num_threads(self._usual_threads if self._module.lent else 1)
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
