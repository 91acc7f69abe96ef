"""The whole contract between the pipeline and a back end."""

from typing import Protocol

from layertap_engine.models.network import Network
from layertap_engine.tokenize.batch import Batch
from layertap_kernels.arrays import Floats


class Backend(Protocol):
    """Runs one model, for one choice of layers and pooling."""

    name: str
    batch_tokens: int
    """The batch size that it runs best at. It must not depend on the thread count, or the vectors would."""

    def run(self, batch: Batch) -> list[Floats]:
        """For each layer, one pooled vector for each of the batch's spans.

        Uses the calling thread alone, releases the GIL, and may be called from several threads at once.
        """


def batch_tokens_for(network: Network) -> int:
    """On a CPU, 256 tokens bring BERT-base's products to full speed, and small batches end evenly across cores.

    A narrower model needs more to hide the fixed cost of a batch.
    """
    return min(2048, max(256, 256 * 768 // network.width))
