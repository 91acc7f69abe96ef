"""The whole contract between the pipeline and a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from layertap_engine.config.choices import BackendName
from layertap_engine.config.taps import SCORE, SITES
from layertap_engine.models.model import Form
from layertap_engine.models.network import Network
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.moments import Moments


@dataclass(frozen=True)
class Abilities:
    """What a back end can do. Each declares its own."""

    form: Form
    """Of the models that it runs."""
    gpu: bool = True
    exact: bool = True
    """Whether it can compute in float32 throughout."""
    sites: tuple[str, ...] = (*SITES, SCORE)
    lacks: Callable[[], str | None] = lambda: None
    """What it needs of this machine and does not find, if anything."""


class Backend(Protocol):
    """Runs one model, for one choice of taps and pooling."""

    name: BackendName
    batch_tokens: int
    """The batch size that it runs best at. It must not depend on the thread count, or the vectors would."""
    least_tokens: int
    """Near a chunk's end, batches shrink to this, so that the cores finish together."""

    def run(self, batch: PackedBatch) -> list[Floats]:
        """For each tap, one pooled vector for each of the batch's spans.

        Uses the calling thread alone, releases the GIL, and may be called from several threads at once.
        """


@dataclass(frozen=True)
class Finished:
    """A batch's spans, by tap. Some are whole rows, and the others are pieces that the host must join."""

    moments: list[Moments]
    """Of the whole rows, before they were cast."""
    vectors: list[Stored]
    """The whole rows, in the storage type. Empty if no vectors are stored."""
    pieces: list[Floats]


@runtime_checkable
class Finisher(Protocol):
    """A back end that also measures and casts rows on its device, and so copies only what will be stored."""

    def finish(self, batch: PackedBatch, whole: Ints) -> Finished | None:
        """`whole` numbers the spans that are whole rows, in the order that they are wanted in.

        None if a value may not be finite once stored. The caller then looks for it, with `run`.
        """


def batch_tokens_for(network: Network) -> int:
    """On a CPU, 256 tokens bring BERT-base's products to full speed, and small batches end evenly across cores.

    A narrower model needs more to hide the fixed cost of a batch.
    """
    return min(2048, max(256, 256 * 768 // network.width))
