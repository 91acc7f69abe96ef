"""Which families the one forward pass covers."""

from collections.abc import Callable, Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Config
from layertap_engine.models.network import Network
from .bert import read_bert, read_distilbert, read_electra, read_roberta
from .gpt2 import read_gpt2

FAMILIES = "a BERT, RoBERTa, XLM-R, DistilBERT, ELECTRA or GPT-2 model"
"""For messages."""

_READERS: dict[str, Callable[[Config, Sequence[Path]], Network | None]] = {
    "bert": read_bert,
    "camembert": read_roberta,
    "distilbert": read_distilbert,
    "electra": read_electra,
    "gpt2": read_gpt2,
    "roberta": read_roberta,
    "xlm-roberta": read_roberta,
}


def read_network(family: str, config: Config, files: Sequence[Path]) -> Network | None:
    """None for a family, or a variant of one, that the one forward pass does not cover."""
    reader = _READERS.get(family)
    return reader(config, files) if reader else None
