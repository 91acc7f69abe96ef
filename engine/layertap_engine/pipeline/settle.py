"""Settle the flags against the model."""

import re
from typing import Any

import msgspec

from layertap_engine.config.ablations import SEEDED, parse_ablations
from layertap_engine.config.choices import TEMPLATE
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.layers import parse_layers
from layertap_engine.config.options import CONVENTIONS, Frame, Options
from layertap_engine.config.taps import parse_sites
from layertap_engine.models.loading.recipe import SentenceRecipe, has_recipe, named_prompts, read_recipe
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer

LARGE = ("t5",)
"""The families whose states outgrow float16. Those of flan-t5-small reach 200,000."""
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
"""These come before a tokenizer's `eos_token`, which in a chat model only ends a turn."""


def recipe_asked(model: Model, flags: ExtractorFlags) -> SentenceRecipe | None:
    """The model's recipe, if the flags say to follow it."""
    if flags.recipe == "auto":
        return read_recipe(model) if flags.unit == "sentence" and not flags.pool and has_recipe(model) else None
    return None if flags.recipe == "none" else read_recipe(model)


def tokenizer_for(model: Model, options: Options, recipe: SentenceRecipe | None) -> Tokenizer:
    tokenizer = model.tokenizer.following(options, model.vocabulary)
    return tokenizer.lowercasing() if recipe and recipe.inputs.lowercase else tokenizer


def settle_options(model: Model, flags: ExtractorFlags, recipe: SentenceRecipe | None = None) -> Options:
    flags = _with_recipe(model, flags, recipe) if recipe else flags
    _check_predictions(model, flags)
    start_token, prompt = _start_token(model, flags), _prompt(model, flags, recipe)
    special = model.tokenizer.special_count(paired=False)
    special += 1 - len(model.tokenizer.lead) if start_token else 0
    shortest = max(1 + special * (flags.special != "none"), 2 * (flags.score == "surprisal"))
    if flags.max_length and not shortest <= flags.max_length <= model.max_length:
        raise InputError(
            f"--max-length cannot be {flags.max_length}. It counts special tokens: for {model.card.name}, "
            f"choose from {shortest} to {model.max_length}."
        )
    if flags.pool == "cls" and (model.causal or not model.tokenizer.lead):
        raise InputError(
            f"{model.card.name} has no special token at the start that sees the whole text. Choose another --pool."
        )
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
        "pool": flags.pool or "mean",
        "recipe": "sentence-transformers" if recipe else None,
        "start_token": start_token,
        "spacing": flags.spacing if flags.spacing != "auto" else "written" if model.causal or flags.score else "spaces",
        "prompt": prompt,
        "causal": model.causal,
        "frame": recipe.frame(model, prompt) if recipe else Frame(prompt) if prompt else None,
        "truncation_side": recipe.inputs.truncation_side if recipe else "right",
        "conventions": CONVENTIONS,
    }
    options = Options(**{name: getattr(flags, name) for name in {*Options.__struct_fields__} - {*settled}}, **settled)
    if recipe and prompt and not recipe.pools_prompt and recipe.inputs.chat is None:
        return _leaving_out_the_prompt(model, options, recipe, prompt)
    return options


def _with_recipe(model: Model, flags: ExtractorFlags, recipe: SentenceRecipe) -> ExtractorFlags:
    """A flag that is given takes the place of the recipe's setting, where the recipe can do without that."""
    name, depth = model.card.name, model.card.depth
    fixed = {"unit": "sentence", "pool": recipe.pool} | (
        {} if recipe.inputs.chat is None else {"control_tokens": "feed"}
    )
    if clashing := [flag for flag in fixed if flags.changed([flag]) and getattr(flags, flag) != fixed[flag]]:
        flag = clashing[0].replace("_", "-")
        raise InputError(f"The recipe of {name} sets --{flag} {fixed[clashing[0]]}. Leave that flag out, or --recipe.")
    if flags.score and flags.recipe == "auto":
        raise InputError(f"The recipe of {name} would change the text that is scored. Give --recipe none.")
    usual = {"special": "keep", "long": recipe.inputs.long, "control_tokens": "feed", "start_token": TEMPLATE}
    own = {flag: value for flag, value in usual.items() if not flags.is_given(flag) or getattr(flags, flag) == "auto"}
    layers = parse_layers(flags.layers, depth)
    if recipe.width not in (None, model.card.width) and depth in layers:  # a store's layers are equally wide
        if layers != (depth,) and flags.changed(["layers"]):
            raise InputError(
                f"The recipe of {name} changes the last layer's width, so it keeps no other. "
                "Leave out --layers, or give --recipe none."
            )
        layers = (depth,)
    return flags.but(**own | fixed, layers=layers, max_length=flags.max_length or recipe.inputs.max_length)


def _start_token(model: Model, flags: ExtractorFlags) -> str | None:
    """The token to feed before each record, unless it is the one that the tokenizer's template adds."""
    name, tokenizer, given = model.card.name, model.tokenizer, flags.start_token

    def is_embedded(token: str) -> bool:
        return (number := tokenizer.token_id(token)) is not None and number < (model.vocabulary or number + 1)

    if given == TEMPLATE:
        return None
    if given and not model.causal:
        raise InputError(f"--start-token is for causal models, and {name} reads in both directions. Leave it out.")
    if given and flags.special == "none":
        raise InputError("--special none feeds no start token. Leave it out, or --start-token.")
    if given and not is_embedded(given):
        raise InputError(
            f"--start-token cannot be {given!r}: {name} embeds no such token. Spell it as its vocabulary does."
        )
    if given:
        return None if [given] == tokenizer.lead else given
    if not model.causal or flags.special == "none" or tokenizer.lead:
        return None
    usual = [*filter(tokenizer.is_control, _ENDS_OF_TEXT), *filter(None, map(tokenizer.roles.get, ("eos", "bos")))]
    if not (found := next(filter(is_embedded, usual), None)):
        fault = f"has no embedding for {usual[0]}" if usual else "has no end-of-text token"
        raise InputError(
            f"A causal model reads a start token before each record, and {name} {fault}. "
            "Name another with --start-token, or feed none with --special none."
        )
    return found


def _prompt(model: Model, flags: ExtractorFlags, recipe: SentenceRecipe | None) -> str | None:
    """The prompt's text, which must not run into the record's first word. A single word is a prompt's name."""
    if not flags.prompt:
        return (recipe.default_prompt or None) if recipe and flags.prompt is None else None
    if flags.prompt in (named := named_prompts(model)):
        return named[flags.prompt] or None
    if re.fullmatch(r"[\w-]+", flags.prompt, re.ASCII):
        known = f"It has: {', '.join(named)}." if named else "It has none."
        raise InputError(
            f"{model.card.name} has no prompt named {flags.prompt!r}. {known} "
            f"Give a text with its closing space or colon, as in --prompt '{flags.prompt}: '."
        )
    if not recipe:
        return flags.prompt + " " * bool(re.search(r"[\w.,;:!?]\Z", flags.prompt, re.ASCII))
    if recipe.inputs.chat is None and re.search(r"\w\Z", flags.prompt, re.ASCII):
        raise InputError(
            "The recipe joins --prompt to each text as it is. End it with a space, or a colon and a space."
        )
    return flags.prompt


def _leaving_out_the_prompt(model: Model, options: Options, recipe: SentenceRecipe, prompt: str) -> Options:
    """sentence-transformers leaves out of the pool as many tokens as the prompt has alone, but for a closing one."""
    frame = options.frame or Frame()
    alone = msgspec.structs.replace(options, frame=Frame(bare=frame.bare))
    tokens = tokenizer_for(model, alone, recipe)([prompt], special=options.special != "none")
    unpooled = len(tokens.ids) - bool(tokens.trails[0])
    return msgspec.structs.replace(options, frame=msgspec.structs.replace(frame, unpooled=unpooled))


def _check_predictions(model: Model, flags: ExtractorFlags) -> None:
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
    if flags.boundary == "corrected" and flags.score == "surprisal" and not len(tokenizer.spaced_ids):
        raise InputError(
            f"No token of {name} begins with a space, so there is nothing to correct. Leave out --boundary."
        )
