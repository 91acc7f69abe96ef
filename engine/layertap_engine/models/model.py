"""A model, checked and ready to hand to a back end."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from layertap_engine.config.layers import Tap, taps_of
from layertap_engine.config.options import Count, Options, Recorded
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Floats
from .families.registry import FAMILIES
from .network import Head, Network
from .torch_module import TorchModule

Form = Literal["network", "module"]
"""A model is either a `Network` for layertap's own forward pass, or a torch module that has its own."""


class ModelCard(Recorded, frozen=True):
    """What a store records about its model."""

    name: str
    revision: str | None
    hash: str
    """A digest of the config, the weights and the tokenizer, and of the recipe's files if the store follows one."""
    family: str
    depth: Count
    width: Count
    neurons: Count | None = None
    """The number of neurons in one block's MLP, or None if they cannot be tapped."""
    recipe_width: Count | None = None
    """The width of the last layer's column, if the store's recipe changes it."""
    hash_without_recipe: str | None = None
    """The digest without the recipe's files, or None if `hash` covers no recipe."""
    respaced: bool = False
    """Whether stores of `conventions` 1 tokenized spaces differently from transformers for this kind of tokenizer."""

    def matches(self, other: "ModelCard") -> bool:
        """Return whether two cards describe the same model. Recipes count only if both cards cover one."""
        return self.hash in (other.hash, other.hash_without_recipe) or self.hash_without_recipe == other.hash

    def widths(self, options: Options) -> dict[str, int]:
        """Return the width of each vector column. `--pool endpoints` lays a row's first and last token side by side."""
        return dict(_widths(self, options.layers, options.sites, 2 if options.pool == "endpoints" else 1))


@functools.lru_cache(maxsize=64)
def _widths(card: ModelCard, layers: tuple[int, ...], sites: tuple[str, ...], sides: int) -> dict[str, int]:
    """Work out `ModelCard.widths`. The result is cached, since every read of a store asks for it several times."""
    unusual = {Tap("neurons", layer): card.neurons for layer in layers}
    unusual[Tap("layer", card.depth)] = card.recipe_width
    return {tap.name: sides * (unusual.get(tap) or card.width) for tap in taps_of(layers, sites)}


@dataclass(frozen=True)
class Model:
    """A loaded model. It has either `weights` or a `module`."""

    card: ModelCard
    tokenizer: Tokenizer
    weights: Network | None
    """The network, if layertap's own forward pass runs the model."""
    module: TorchModule | None
    """The torch module, if the transformers back end runs the model."""
    ablated: tuple[str, ...] = ()
    """The ablations that the checkpoint was fine-tuned with."""
    head: Head | None = None
    """The prediction head. It joins the `weights` only for scoring, so that other runs do not pack it."""
    unsupported: str | None = None
    """The setting in config.json that only transformers can compute, if there is one."""
    folder: Path | None = None
    causal: bool = False
    """Whether each token sees only those before it."""
    has_adapter: bool = False
    probed_states: Floats | None = field(default=None, compare=False)
    """For a module, its states for one sentence, as (layers, tokens, width)."""

    @property
    def form(self) -> Form:
        return "network" if self.weights else "module"

    @property
    def live_device(self) -> str | None:
        """ "cpu" or "cuda" for a live module, and otherwise None.

        A live module is one that the user gave in Python. It runs where it is, one batch at a time, as its hooks
        expect.
        """
        return self.module.device.type if self.module and self.module.live else None

    @property
    def max_length(self) -> int:
        return (self.module or self.network).max_length

    @property
    def vocabulary(self) -> int | None:
        """The number of tokens that the model has embeddings for, if that is known."""
        if self.module:
            return getattr(self.module.text_config, "vocab_size", None)
        return self.network.embeddings.words.shape[0]

    @property
    def network(self) -> Network:
        return self.network_for("Reading its weights")

    def network_for(self, purpose: str) -> Network:
        """Return the network. If there is none, raise an error that says that `purpose` needs one."""
        if not self.weights:
            covered = self.folder and not self.unsupported
            remedy = "Choose another --backend" if covered else f"Use {FAMILIES}, given by its id or its folder"
            raise InputError(
                f"{purpose} needs one of layertap's own back ends, and {self.card.name} runs on the transformers "
                f"back end. {remedy}."
            )
        return self.weights
