"""Settle the flags against the model."""

from typing import Any

from layertap_engine.config.ablations import SEEDED, parse_ablations
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import parse_layers
from layertap_engine.config.options import Options
from layertap_engine.config.taps import parse_sites
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, log


def settle_options(model: Model, flags: ExtractFlags) -> Options:
    shortest = 1 + (0 if flags.special == "none" else model.tokenizer.special_count(paired=False))
    if flags.max_length and not shortest <= flags.max_length <= model.max_length:
        raise InputError(
            f"--max-length cannot be {flags.max_length}. It counts special tokens: for {model.card.name}, "
            f"choose from {shortest} to {model.max_length}."
        )
    if flags.pool == "cls" and not model.tokenizer.lead:
        raise InputError(f"{model.card.name} puts no special token before the text. Choose a --pool other than cls.")
    layers, sites = parse_layers(flags.layers, model.card.depth), parse_sites(flags.sites)
    if layers == (0,) and sites[0] == "layer" and sites[1:]:
        log.warning("Layer 0 has no block, so --sites %s adds nothing.", ",".join(sites[1:]))
        sites = sites[:1]
    ablations = parse_ablations([*parse_ablations(flags.ablate), *model.ablated])
    settled: dict[str, Any] = {
        "layers": layers if "layer" in sites else tuple(filter(None, layers)),
        "sites": sites,
        "ablate": ablations,
        "seed": flags.seed if set(ablations) & set(SEEDED) else 0,
        "max_length": flags.max_length or model.max_length,
        "dtype": flags.dtype or ("float32" if flags.precision == "exact" else "float16"),
        "no_vectors": bool(flags.no_vectors),
    }
    as_asked = {name: getattr(flags, name) for name in Options.__struct_fields__}
    return Options(**as_asked | settled)
