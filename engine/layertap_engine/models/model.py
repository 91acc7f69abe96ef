"""A model, checked and ready to hand to a back end."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from layertap_engine.config.options import Count, Options, Recorded
from layertap_engine.config.taps import Tap
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.tokenizer import Tokenizer
from .families.registry import FAMILIES
from .network import Head, Network
from .torch_module import TorchModule

Form = Literal["network", "module"]


class ModelCard(Recorded, frozen=True):
    """What a store records about its model."""

    name: str
    revision: str | None
    hash: str
    """Of the config, the weights and the tokenizer, and of the recipe's files if the store follows one."""
    family: str
    depth: Count
    width: Count
    neurons: Count | None = None
    """Of one block's MLP, if that can be tapped."""
    recipe_width: Count | None = None
    """Of the last layer's column, if the store's recipe ends in a dense layer."""
    hash_without_recipe: str | None = None
    """None if `hash` covers no recipe."""
    respaced: bool = False
    """Whether its tokenizer is of a kind that conventions 1 gave other ids than transformers, around spaces."""

    def matches(self, other: "ModelCard") -> bool:
        """Whether they are of one model. Their recipes count only if both cards cover one."""
        return self.hash in (other.hash, other.hash_without_recipe) or self.hash_without_recipe == other.hash

    def widths(self, options: Options) -> dict[str, int]:
        """Of each vector column. `endpoints` lays a row's first and last token side by side."""
        sides = 2 if options.pool == "endpoints" else 1
        own = {Tap("layer", self.depth): self.recipe_width} | {
            Tap("neurons", layer): self.neurons for layer in options.layers
        }
        return {tap.name: sides * (own.get(tap) or self.width) for tap in options.taps}


@dataclass(frozen=True)
class Model:
    card: ModelCard
    tokenizer: Tokenizer
    weights: Network | None
    """For the one forward pass."""
    module: TorchModule | None
    """Or else a module that has its own."""
    ablated: tuple[str, ...] = ()
    """What the checkpoint was fine-tuned without."""
    head: Head | None = None
    """It joins the `weights` only for scoring, so that nothing else packs it."""
    unsupported: str | None = None
    """The setting that leaves it to transformers."""
    folder: Path | None = None
    causal: bool = False
    """Whether each token sees only those before it."""

    @property
    def form(self) -> Form:
        return "network" if self.weights else "module"

    @property
    def live_device(self) -> str | None:
        """cpu or cuda, for a live module. It runs where it is, and one batch at a time, as its hooks expect."""
        return self.module.device.type if self.module and self.module.live else None

    @property
    def max_length(self) -> int:
        return (self.module or self.network).max_length

    @property
    def vocabulary(self) -> int | None:
        """How many tokens it embeds."""
        return (
            getattr(self.module.config, "vocab_size", None) if self.module else self.network.embeddings.words.shape[0]
        )

    @property
    def network(self) -> Network:
        return self.network_for("Reading its weights")

    def network_for(self, purpose: str) -> Network:
        if not self.weights:
            covered = self.folder and not self.unsupported
            remedy = "Choose another --backend" if covered else f"Use {FAMILIES}, given by its id or its folder"
            raise InputError(
                f"{purpose} needs one of layertap's own back ends, and {self.card.name} runs on the transformers "
                f"back end. {remedy}."
            )
        return self.weights
