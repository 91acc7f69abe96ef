"""MPNet: RoBERTa without segments, and with a relative bias that all blocks share."""

from collections.abc import Sequence
from pathlib import Path

from layertap_engine.models.checkpoint import Checkpoint
from layertap_engine.models.network import Network, RelativeBias
from .bert import ROBERTA_NAMES, read_bert
from .config import Config, expect

_NAMES = ROBERTA_NAMES._replace(
    attention=tuple(f"attention.{name}" for name in ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"))
)
_BUCKETS, _REACH = 32, 128


def read_mpnet(config: Config, files: Sequence[Path]) -> Network:
    config = {"vocab_size": 30527, "num_attention_heads": 12, **config, "type_vocab_size": 0, "is_decoder": False}
    expect(config, relative_attention_num_buckets=_BUCKETS)

    def bias(checkpoint: Checkpoint) -> RelativeBias:
        weight = checkpoint.tensor("encoder.relative_attention_bias.weight", _BUCKETS, config["num_attention_heads"])
        return RelativeBias(weight, _REACH)

    return read_bert(config, files, _NAMES, first_position=2, head_activation="gelu", relative_bias=bias)
