"""Turn flags into the `Options` that a store records, with every default that depends on the model filled in."""

import re
from typing import Any

import msgspec

from layertap_engine.config.ablations import RANDOM_ABLATIONS, parse_ablations, parse_steer
from layertap_engine.config.choices import TEMPLATE
from layertap_engine.config.declare import dashed
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.layers import parse_layers, parse_sites
from layertap_engine.config.options import CONVENTIONS, Frame, Options
from layertap_engine.models.directions import hashes_of
from layertap_engine.models.loading.recipe import SentenceRecipe, has_recipe, named_prompts, read_recipe
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer

_FLOAT32_FAMILIES = ("t5",)
"""These are stored as float32 even if a sample would fit float16. The states of flan-t5-small reach 200,000."""
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
"""As a start token, these are preferred to the tokenizer's `eos_token`, which in a chat model only ends a turn."""


def recipe_to_follow(model: Model, flags: ExtractorFlags) -> SentenceRecipe | None:
    """Read the model's sentence-transformers recipe, if the flags say to follow it."""
    if flags.recipe == "auto":
        return read_recipe(model) if flags.unit == "sentence" and not flags.pool and has_recipe(model) else None
    return None if flags.recipe == "none" else read_recipe(model)


def tokenizer_for(model: Model, options: Options, recipe: SentenceRecipe | None) -> Tokenizer:
    """Set up the model's tokenizer to feed text as the options and the recipe say."""
    tokenizer = model.tokenizer.following(options, model.vocabulary)
    return tokenizer.lowercasing() if recipe and recipe.inputs.lowercase else tokenizer


def settle_options(model: Model, flags: ExtractorFlags, recipe: SentenceRecipe | None = None) -> Options:
    """Check that the model can do what the flags ask, and decide everything that they leave open."""
    if recipe:
        flags = _with_recipe(model, flags, recipe)
    _check_score_and_mask(model, flags)
    start_token = _start_token(model, flags)
    prompt = _prompt(model, flags, recipe)
    _check_max_length(model, flags, start_token)
    _check_context(model, flags, start_token)
    if flags.pool == "cls" and (model.causal or not model.tokenizer.lead):
        raise InputError(
            f"{model.card.name} has no special token at the start that sees the whole text. Choose another --pool."
        )
    layers, sites = parse_layers(flags.layers, model.card.depth), parse_sites(flags.sites)
    if layers == (0,) and sites[0] == "layer" and sites[1:]:
        log.warning("Layer 0 has no block, so --sites %s adds nothing.", ",".join(sites[1:]))
        sites = sites[:1]
    ablations = parse_ablations([*parse_ablations(flags.ablate), *model.ablated])
    if "layer" not in sites:  # the other sites lie inside a block, and layer 0 has none
        layers = tuple(layer for layer in layers if layer != 0)
    steer = "{}:{!r}".format(*parse_steer(flags.steer)) if flags.steer else None
    needs_float32 = flags.precision == "exact" or model.card.family in _FLOAT32_FAMILIES
    default_spacing = "written" if model.causal or flags.score else "spaces"
    frame = Frame(prompt) if prompt else None
    settled: dict[str, Any] = {
        "layers": layers,
        "sites": sites,
        "ablate": ablations,
        "seed": flags.seed if set(ablations) & set(RANDOM_ABLATIONS) else 0,
        "max_length": flags.max_length or model.max_length,
        "dtype": flags.dtype or ("float32" if needs_float32 else "float16"),
        "no_vectors": bool(flags.no_vectors),
        "mask": bool(flags.mask),
        "pool": flags.pool or "mean",
        "recipe": "sentence-transformers" if recipe else None,
        "start_token": start_token,
        "spacing": default_spacing if flags.spacing == "auto" else flags.spacing,
        "prompt": prompt,
        "causal": model.causal,
        "frame": recipe.frame(model, prompt) if recipe else frame,
        "truncation_side": recipe.inputs.truncation_side if recipe else "right",
        "conventions": CONVENTIONS,
        "steer": steer,
        "lens": bool(flags.lens),
        "direction_hashes": hashes_of(ablations, steer),
    }
    as_given = {name: getattr(flags, name) for name in Options.__struct_fields__ if name not in settled}
    options = Options(**as_given, **settled)
    if recipe and prompt and not recipe.pools_prompt and recipe.inputs.chat is None:
        return _with_prompt_unpooled(model, options, recipe, prompt)
    return options


def _special_count(model: Model, flags: ExtractorFlags, start_token: str | None) -> int:
    """Return how many special tokens a single text is fed with. A start token replaces the tokenizer's leading ones."""
    if flags.special == "none":
        return 0
    return model.tokenizer.special_count(paired=False) + (1 - len(model.tokenizer.lead) if start_token else 0)


def _check_max_length(model: Model, flags: ExtractorFlags, start_token: str | None) -> None:
    shortest = _special_count(model, flags, start_token) + 1
    if flags.score == "surprisal":  # one token must come before the one that is predicted
        shortest = max(shortest, 2)
    if flags.max_length and not shortest <= flags.max_length <= model.max_length:
        raise InputError(
            f"--max-length cannot be {flags.max_length}. It counts special tokens: for {model.card.name}, "
            f"choose from {shortest} to {model.max_length}."
        )


def _check_context(model: Model, flags: ExtractorFlags, start_token: str | None) -> None:
    if flags.context is None:
        return
    if not model.causal:
        raise InputError(
            f"--context is for causal models, and {model.card.name} reads in both directions. Leave it out."
        )
    limit, special_tokens = flags.max_length or model.max_length, _special_count(model, flags, start_token)
    if flags.context + special_tokens >= limit:
        raise InputError(
            f"--context cannot be {flags.context}. With the special tokens and the row's own, it must fit into {limit} "
            "tokens. Lower it."
        )
    has_start = flags.special != "none" and (start_token or model.tokenizer.lead)
    if flags.score and not flags.context and not has_start:
        raise InputError("With --context 0 and no start token, nothing predicts a row. Feed one, or raise --context.")


def _with_recipe(model: Model, flags: ExtractorFlags, recipe: SentenceRecipe) -> ExtractorFlags:
    """Apply the recipe's settings. A flag that the user gave wins, unless the recipe cannot work with it."""
    name, depth = model.card.name, model.card.depth
    required = {"unit": "sentence", "pool": recipe.pool}
    if recipe.inputs.chat is not None:
        required["control_tokens"] = "feed"
    for flag, value in required.items():
        if flags.changed([flag]) and getattr(flags, flag) != value:
            raise InputError(
                f"The recipe of {name} sets --{dashed(flag)} {value}. Leave that flag out, or give --recipe none."
            )
    if flags.score and flags.recipe == "auto":
        raise InputError(f"The recipe of {name} would change the text that is scored. Give --recipe none.")
    defaults = {"special": "keep", "long": recipe.inputs.long, "control_tokens": "feed", "start_token": TEMPLATE}
    left_open = [flag for flag in defaults if not flags.is_given(flag) or getattr(flags, flag) == "auto"]
    settings = {flag: defaults[flag] for flag in left_open} | required
    layers = parse_layers(flags.layers, depth)
    if recipe.width not in (None, model.card.width) and depth in layers:  # all of a store's layers must have one width
        if layers != (depth,) and flags.changed(["layers"]):
            raise InputError(
                f"The recipe of {name} changes the last layer's width, so it keeps no other. "
                "Leave out --layers, or give --recipe none."
            )
        layers = (depth,)
    return flags.but(**settings, layers=layers, max_length=flags.max_length or recipe.inputs.max_length)


def _start_token(model: Model, flags: ExtractorFlags) -> str | None:
    """Return the token to feed before each record, or None to feed only what the tokenizer's template adds."""
    name, tokenizer, given = model.card.name, model.tokenizer, flags.start_token

    def is_embedded(token: str) -> bool:
        token_id = tokenizer.token_id(token)
        return token_id is not None and (not model.vocabulary or token_id < model.vocabulary)

    if given == TEMPLATE:
        return None
    if given and not model.causal:
        raise InputError(f"--start-token is for causal models, and {name} reads in both directions. Leave it out.")
    if given and flags.special == "none":
        raise InputError("--special none feeds no start token. Give only one of it and --start-token.")
    if given and not is_embedded(given):
        raise InputError(
            f"--start-token cannot be {given!r}: {name} embeds no such token. Spell it as its vocabulary does."
        )
    if given:
        return None if [given] == tokenizer.lead else given
    if not model.causal or flags.special == "none" or tokenizer.lead:
        return None
    candidates = [token for token in _ENDS_OF_TEXT if tokenizer.is_control(token)]
    candidates += [token for role in ("eos", "bos") if (token := tokenizer.roles.get(role))]
    found = next(filter(is_embedded, candidates), None)
    if not found:
        fault = f"has no embedding for {candidates[0]}" if candidates else "has no end-of-text token"
        raise InputError(
            f"A causal model reads a start token before each record, and {name} {fault}. "
            "Name another with --start-token, or feed none with --special none."
        )
    return found


def _prompt(model: Model, flags: ExtractorFlags, recipe: SentenceRecipe | None) -> str | None:
    """Return the prompt's text, which must not run into the record's first word.

    A `--prompt` of a single word is taken as the name of one of the model's own prompts.
    """
    if recipe and flags.prompt is None:
        return recipe.default_prompt or None
    if not flags.prompt:
        return None
    named = named_prompts(model)
    if flags.prompt in named:
        return named[flags.prompt] or None
    if re.fullmatch(r"[\w-]+", flags.prompt, re.ASCII):
        known = f"It has: {', '.join(named)}." if named else "It has none."
        raise InputError(
            f"{model.card.name} has no prompt named {flags.prompt!r}. {known} "
            f"Give a text with its closing space or colon, as in --prompt '{flags.prompt}: '."
        )
    if not recipe:
        needs_space = re.search(r"[\w.,;:!?]\Z", flags.prompt, re.ASCII)
        return f"{flags.prompt} " if needs_space else flags.prompt
    if recipe.inputs.chat is None and re.search(r"\w\Z", flags.prompt, re.ASCII):
        raise InputError(
            "The recipe joins --prompt to each text as it is. End it with a space, or a colon and a space."
        )
    return flags.prompt


def _with_prompt_unpooled(model: Model, options: Options, recipe: SentenceRecipe, prompt: str) -> Options:
    """Leave the prompt's tokens out of the pooled vector.

    They are counted as sentence-transformers does: by tokenizing the prompt alone, less any closing special token.
    """
    frame = options.frame or Frame()
    alone = msgspec.structs.replace(options, frame=Frame(bare=frame.bare))
    tokens = tokenizer_for(model, alone, recipe)([prompt], special=options.special != "none")
    unpooled = len(tokens.ids) - (1 if tokens.trails[0] else 0)
    return msgspec.structs.replace(options, frame=msgspec.structs.replace(frame, unpooled=unpooled))


def _check_score_and_mask(model: Model, flags: ExtractorFlags) -> None:
    """Refuse a `--score`, `--mask` or `--boundary` that does not suit the model or its tokenizer."""
    name, tokenizer = model.card.name, model.tokenizer
    causal = model.causal
    if flags.score and flags.lens:
        model.network_for("--lens")
    if flags.score and not (model.head or (model.module and model.module.with_head(causal=causal))):
        raise InputError(
            f"--score needs a head that predicts tokens, and {name} has none. Use a language model's checkpoint."
        )
    if flags.score and causal != (flags.score == "surprisal"):
        kind, fitting = ("a causal", "surprisal") if causal else ("a masked", "pll or pll-l2r")
        raise InputError(f"{name} is {kind} model, so --score cannot be {flags.score}. Choose {fitting}.")
    if flags.mask and causal:  # its vocabulary may have a mask token all the same, as Gemma's has
        raise InputError(f"--mask is for masked models, such as BERT, and {name} is a causal one. Leave it out.")
    if (flags.mask or (flags.score and not causal)) and tokenizer.id_of("mask") is None:
        flag = "--mask" if flags.mask else f"--score {flags.score}"
        raise InputError(f"{flag} needs a mask token, and {name} has none. Use a masked model, such as BERT.")
    if flags.boundary == "corrected" and flags.score == "surprisal" and not len(tokenizer.spaced_ids):
        raise InputError(
            f"No token of {name} begins with a space, so there is nothing to correct. Leave out --boundary."
        )
