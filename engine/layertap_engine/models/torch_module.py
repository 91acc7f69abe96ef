"""Run a torch module that follows transformers' conventions. It is loaded here, or is the user's own live module."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from layertap_engine.system.errors import InputError, LayertapError, first_line, log, require
from layertap_kernels.arrays import Bools, Floats, Ints

_USUAL_LENGTH = 512
_HOOKS_FLAG = "_output_capturing_hooks_installed"


class TorchModule:
    def __init__(self, module: Any, name: str, folder: Path | None = None) -> None:
        """`folder` is where the module was loaded from. Without one it is the user's live module."""
        self.name, self.live, self._whole, self._folder = name, folder is None, module, folder
        self._with_head: TorchModule | None = None
        self.config = getattr(module, "config", None)
        self.text_config = getattr(self.config, "text_config", None) or self.config
        """The settings of the text model, which a model that also takes images keeps apart."""
        if getattr(self.config, "is_encoder_decoder", False) and hasattr(module, "get_encoder"):
            module = module.get_encoder()
        elif hasattr(type(module), "base_model_prefix"):
            module = module.base_model  # without its task head
        self._module = module

    @property
    def max_length(self) -> int:
        length = getattr(self.text_config, "max_position_embeddings", None) or 0
        for name, part in self._module.named_modules():
            if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
                return int(length - part.padding_idx - 1)  # positions start after the pad id, as in RoBERTa
        return length if length > 0 else _USUAL_LENGTH

    @property
    def is_stock(self) -> bool:
        """Whether every layer comes from torch, transformers or peft, and none embeds relative distances."""
        packages = {type(part).__module__.partition(".")[0] for part in self._module.modules()}
        names = (name for name, _ in self._module.named_modules())
        return packages <= {"torch", "transformers", "peft"} and not any("distance_embedding" in name for name in names)

    @property
    def device(self) -> Any:
        return next(self._module.parameters()).device

    def move(self, device: str) -> None:
        """Move the module to a device. A live module must not be moved."""
        try:
            self._whole.to(device)
        except RuntimeError as error:
            self._whole.to("cpu")
            raise LayertapError(
                f"Cannot move {self.name} to {device}: {first_line(error)}. Free memory there."
            ) from error

    def with_head(self, *, causal: bool) -> "TorchModule | None":
        """Return the module with the head that predicts tokens, or None if it has none."""
        if getattr(self.config, "is_encoder_decoder", False):
            return None
        if not self._folder:
            return self if getattr(self._whole, "get_output_embeddings", lambda: None)() is not None else None
        if not self._with_head:
            with suppress(InputError):
                loader = "AutoModelForCausalLM" if causal else "AutoModelForMaskedLM"
                self._with_head = load_module(self._folder, self.name, "--score", loader)
        return self._with_head

    def hidden_states(self, ids: Ints, types: Ints, mask: Bools) -> list[Any]:
        """Return each layer's tensor, (inputs, length, width), for inputs that are padded on the right."""
        return list(self._call(self._module, ids, types, mask, output_hidden_states=True).hidden_states)

    def logits(self, ids: Ints, types: Ints, mask: Bools) -> Any:
        """Return the tensor of (inputs, length, vocabulary). The module must be one that `with_head` gave."""
        output = self._call(self._whole, ids, types, mask)
        return output.prediction_logits if hasattr(output, "prediction_logits") else output.logits  # as in pretraining

    def _call(self, module: Any, ids: Ints, types: Ints, mask: Bools, **settings: bool) -> Any:
        import torch

        given = {
            "input_ids": np.where(mask, ids, getattr(self.text_config, "pad_token_id", None) or 0),
            "attention_mask": mask,
        }
        if types.any() and getattr(self.config, "type_vocab_size", 0) > 1:
            given["token_type_ids"] = types
        device = self.device
        tensors = {name: torch.as_tensor(values, dtype=torch.long, device=device) for name, values in given.items()}
        with torch.no_grad(), _borrowed(self._whole) if self.live else nullcontext():
            return module(**tensors, **settings, return_dict=True)

    def probe(self, ids: Ints) -> Floats:
        """Return one input's states as (layers, tokens, width). Raises an error if the module cannot give them."""
        try:
            states = self.hidden_states(ids[None], np.zeros_like(ids)[None], np.ones((1, len(ids)), bool))
            shapes = {tuple(layer.shape[:-1]) for layer in states}
            widths = {layer.shape[-1] for layer in states}
        except Exception as error:  # a forward pass that is not ours can raise anything
            raise InputError(
                f"{self.name} does not give hidden states for text: {first_line(error)}. "
                "Use a model that takes input_ids, attention_mask and output_hidden_states."
            ) from error
        if shapes != {(1, len(ids))} or len(widths) != 1:
            raise InputError(f"{self.name} does not give one vector of one width for each token. Use another model.")
        return np.stack([layer[0].float().cpu().numpy() for layer in states])

    def is_causal(self, ids: Ints, states: Floats) -> bool:
        """Return whether the `states` of an input's first half stay the same when its second half is changed."""
        import torch

        half = len(ids) // 2
        changed = self.probe(np.concatenate([ids[:half], ids[half:] // 2]))[:, :half]
        epsilons = [torch.finfo(one.dtype).eps for one in self._whole.parameters() if one.is_floating_point()]
        rounding = max(1e-5, *epsilons)
        return bool(np.linalg.norm(changed[-1] - states[-1, :half]) <= rounding * np.linalg.norm(states[-1, :half]))

    def weights_hash(self) -> str:
        """Return a digest of the module's state. Also warns if the module computes in less than float32."""
        import torch

        digest = xxhash.xxh3_128()
        for name, tensor in self._whole.state_dict().items():
            if torch.is_tensor(tensor):
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        if narrow := {str(one.dtype) for one in self._whole.parameters()} - {"torch.float32", "torch.float64"}:
            log.warning("%s computes in %s, so the limits on error do not hold.", self.name, min(narrow))
        return digest.hexdigest()


def load_module(folder: Path, name: str, cause: str, loader: str = "AutoModel") -> TorchModule:
    """Load a model with transformers. `cause` says why layertap's own back ends do not run it, for messages."""
    reason = f"{name} runs on the transformers back end ({cause})"
    torch, transformers = require("torch", reason), require("transformers", reason)
    settings = {"dtype": torch.float32, "trust_remote_code": False, "weights_only": True, "output_loading_info": True}
    try:
        with quietly(transformers.logging):
            module, report = getattr(transformers, loader).from_pretrained(folder, **settings)
    except Exception as error:  # transformers raises many kinds
        custom = "trust_remote_code" in str(error)
        fault = "it needs its own code, which layertap never runs" if custom else first_line(error).split(". ")[0]
        raise InputError(f"Cannot load {name}: {fault}. If you can load it, give the module in Python.") from error
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # the default attention would leave the cap out
    unused = ("pooler.", "decoder.") if module.config.is_encoder_decoder else ("pooler.",)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(f"{folder} lacks the weight {missing[0]}. Check that its config.json goes with its weights.")
    return TorchModule(module.eval(), name, folder)


@contextmanager
def quietly(their_logging: Any) -> Iterator[None]:
    """Silence transformers' warnings and progress bars for a while. `their_logging` is `transformers.logging`."""
    verbosity, bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity_error()
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(verbosity)
        if bars:
            their_logging.enable_progress_bar()


@contextmanager
def _borrowed(module: Any) -> Iterator[None]:
    """Run the user's module with dropout off, and leave it as it was.

    transformers adds hooks to catch the hidden states, so those are removed afterwards.
    """
    before = [(part, part.training, set(part._forward_hooks), _HOOKS_FLAG in vars(part)) for part in module.modules()]
    for part, *_ in before:
        part.training = False  # unlike eval(), this makes no adapter merge its weights
    try:
        yield
    finally:
        for part, training, hooks, flagged in before:
            part.training = training
            for added in part._forward_hooks.keys() - hooks:
                del part._forward_hooks[added]
            if not flagged:
                vars(part).pop(_HOOKS_FLAG, None)
