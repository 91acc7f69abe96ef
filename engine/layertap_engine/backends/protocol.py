"""The whole contract between the pipeline and a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from layertap_engine.config.choices import BackendName
from layertap_engine.config.layers import SCORE, SITES
from layertap_engine.config.options import PrecisionMix
from layertap_engine.models.model import Form
from layertap_engine.models.network import Network
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.moments import Moments


@dataclass(frozen=True)
class Abilities:
    """What a back end can do. `choose.py` reads this to decide which back ends can serve a run."""

    form: Form
    """The form of model that it runs."""
    gpu: bool = True
    exact: bool = True
    """Whether it can compute in float32 throughout."""
    sites: tuple[str, ...] = (*SITES, SCORE)
    uses_torch: bool = False
    """torch keeps settings such as autocast for each thread, so it must not run on the caller's."""
    lacks: Callable[[], str | None] = lambda: None
    """Returns what the back end needs and this machine lacks, or None."""


class Backend(Protocol):
    """Runs one model, for one choice of taps and pooling."""

    name: BackendName
    batch_tokens: int
    """The batch size that it runs best at. It must not depend on the thread count, or the vectors would too."""
    least_tokens: int
    """Near the end of a chunk, batches shrink to this size, so that the cores finish together."""

    def run(self, batch: PackedBatch) -> list[Floats]:
        """Return a matrix for each tap, with one pooled vector for each of the batch's spans.

        It releases the GIL, and may be called from several threads at once. It uses only the calling thread, unless it
        can tell that other cores are idle.
        """


@dataclass(frozen=True)
class Choice:
    """A back end that has been opened, and what a store records about it."""

    backend: Backend
    error: tuple[float, ...] | None = None
    """The measured error of each requested layer, or None if the back end computes in float32."""
    gpus: tuple[int, ...] = ()
    """The back end runs on the first of these GPUs. Each of the others gets a process of its own."""
    mix: PrecisionMix | None = None
    """On the native back end, the matrix products that need more precision than its fastest form has."""
    recomputed: float | None = None
    """The share of the built-in sample's tokens that were computed again in float32, if the back end does that."""


@dataclass(frozen=True)
class Finished:
    """What a `Finisher` returns for a batch. Each list has one entry for each tap.

    Most spans are whole rows of the store. A partial span is only a part of its row, such as one window of a long
    sentence, and the caller must combine it with the other parts.
    """

    moments: list[Moments]
    """The statistics of the whole rows, taken before they were cast to the storage type."""
    vectors: list[Stored]
    """The whole rows, in the storage type. The list is empty if the run stores no vectors."""
    partials: list[Floats]
    """The pooled vectors of the partial spans, in float32."""
    recomputed: int
    """How many of the batch's tokens were computed again."""


class Finisher(ABC):
    """A back end that also repairs its tokens at risk, computes statistics and casts rows.

    One on a GPU then copies back only the results.
    """

    def run(self, batch: PackedBatch) -> list[Floats]:
        return self.run_and_count(batch)[0]

    @abstractmethod
    def run_and_count(self, batch: PackedBatch) -> tuple[list[Floats], int]:
        """Like `run`, but also returns how many tokens were computed again in float32."""

    @abstractmethod
    def finish(self, batch: PackedBatch, whole: Ints) -> Finished | None:
        """Run a batch. `whole` holds the indices of the spans that are whole rows, in the order to return them in.

        Returns None if a value may not be finite once it is stored. The caller then uses `run` to find that value.
        """


def batch_tokens_for(network: Network) -> int:
    """Return the number of tokens in a batch on a CPU.

    256 tokens bring BERT-base's matrix products to full speed, and small batches end evenly across cores. A narrower
    model needs more tokens to hide the fixed cost of a batch.
    """
    return min(2048, max(256, 256 * 768 // network.width))
