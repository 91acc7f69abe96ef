"""Settle the flags against the model."""

from typing import Any

from layertap_engine.config.ablations import SEEDED, parse_ablations
from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import parse_layers
from layertap_engine.config.options import Options
from layertap_engine.config.taps import parse_sites
from layertap_engine.models.loading.recipe import has_recipe, read_recipe
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, log

LARGE = ("t5",)
"""The families whose states outgrow float16. Those of flan-t5-small reach 200,000."""


def settle_options(model: Model, flags: ExtractFlags) -> Options:
    flags = _with_recipe(model, flags)
    _check_predictions(model, flags)
    shortest = 1 + (0 if flags.special == "none" else model.tokenizer.special_count(paired=False))
    shortest += flags.score == "surprisal" and not (flags.special != "none" and model.tokenizer.lead)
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
        "dtype": flags.dtype or ("float32" if flags.precision == "exact" or model.card.family in LARGE else "float16"),
        "no_vectors": bool(flags.no_vectors),
        "mask": bool(flags.mask),
    }
    as_asked = {name: getattr(flags, name) for name in Options.__struct_fields__}
    return Options(**as_asked | settled)


def _with_recipe(model: Model, flags: ExtractFlags) -> ExtractFlags:
    name, depth = model.card.name, model.card.depth
    if not flags.recipe:
        if flags.unit == "sentence" and has_recipe(model):
            log.warning(
                "%s has a recipe for sentence vectors, and these differ from its results. "
                "For those of sentence-transformers, give --recipe sentence-transformers.",
                name,
            )
        return flags
    recipe = read_recipe(model)
    own = {"unit": "sentence", "pool": recipe.pool, "special": "keep", "long": "truncate", "control_tokens": "feed"}
    if clashing := [flag for flag in own if flags.changed([flag]) and getattr(flags, flag) != own[flag]]:
        raise InputError(
            f"The recipe of {name} sets --{dashed(clashing[0])} {own[clashing[0]]}. Leave that flag out, or --recipe."
        )
    layers = parse_layers(flags.layers, depth)
    if recipe.width not in (None, model.card.width):  # a store's layers are equally wide
        if layers != (depth,) and flags.changed(["layers"]):
            raise InputError(
                f"The recipe of {name} changes the last layer's width, so it keeps no other. Leave out --layers."
            )
        layers = (depth,)
    if depth not in layers or "layer" not in parse_sites(flags.sites):
        raise InputError(f"--recipe gives its result as layer {depth}. Keep that in --layers, and layer in --sites.")
    return flags.but(**own, layers=layers, max_length=flags.max_length or min(recipe.max_length, model.max_length))


def _check_predictions(model: Model, flags: ExtractFlags) -> None:
    name, tokenizer = model.card.name, model.tokenizer
    causal = bool(flags.score) and model.network_for("--score").causal
    if flags.score and not model.head:
        raise InputError(
            f"--score needs a head that predicts tokens, and {name} has none. Use a language model's checkpoint."
        )
    if flags.score and causal != (flags.score == "surprisal"):
        kind, fitting = ("a causal", "surprisal") if causal else ("a masked", "pll or pll-l2r")
        raise InputError(f"{name} is {kind} model, so --score cannot be {flags.score}. Choose {fitting}.")
    if (flags.mask or (flags.score and not causal)) and tokenizer.id_of("mask") is None:
        flag = "--mask" if flags.mask else f"--score {flags.score}"
        raise InputError(f"{flag} needs a mask token, and {name} has none. Use a masked model, such as BERT.")
    if flags.score == "surprisal" and tokenizer.start_id is None and flags.special != "none" and not tokenizer.lead:
        raise InputError(
            f"--score surprisal needs a start token, and {name} has none. Set bos_token in its tokenizer_config.json."
        )
    if flags.boundary == "corrected" and flags.score == "surprisal" and not len(tokenizer.spaced_ids):
        raise InputError(
            f"No token of {name} begins with a space, so there is nothing to correct. Leave out --boundary."
        )
