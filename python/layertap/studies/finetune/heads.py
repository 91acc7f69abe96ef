"""Run a batch through each kind of transformers' heads. Importing this needs torch."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .task import IGNORED, Head, Window


@dataclass(frozen=True)
class Runner:
    module: Any
    head: Head

    def loss(self, windows: Sequence[Window]) -> Any:
        labels = [window.labels for window in windows]
        if self.head == "Seq2SeqLM":
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of how it trained in 2021
                return self.module(**self._inputs(windows), labels=self._padded(labels, IGNORED), use_cache=False).loss
        logits = self._logits(windows)
        if self.head == "TokenClassification":  # classes come second
            return torch.nn.functional.cross_entropy(logits.transpose(1, 2), self._padded(labels, IGNORED))
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(np.array(labels)).to(logits.device))

    def outputs(self, windows: Sequence[Window]) -> Any:
        """What a split's `score` takes."""
        found = self.module.generate(**self._inputs(windows)) if self.head == "Seq2SeqLM" else self._logits(windows)
        return found.cpu().numpy()

    def _logits(self, windows: Sequence[Window]) -> Any:
        """(windows, classes or choices), (windows, tokens, classes), or for an answer's ends (windows, tokens, 2)."""
        inputs = self._inputs(windows)
        if self.head == "MultipleChoice":  # each ending goes by itself, so that their number may vary
            logits = self.module(**{name: values[:, None] for name, values in inputs.items()}).logits[:, 0]
            return torch.nn.utils.rnn.pad_sequence(
                logits.split([1 + len(one.cuts) for one in windows]), True, -math.inf
            )
        output = self.module(**inputs)
        if self.head != "QuestionAnswering":
            return output.logits
        logits = torch.stack([output.start_logits, output.end_logits], dim=2)
        return logits.masked_fill(inputs["attention_mask"][:, :, None] == 0, -math.inf)

    def _inputs(self, windows: Sequence[Window]) -> dict[str, Any]:
        config, ids = self.module.config, [row for one in windows for row in np.split(one.ids, one.cuts)]
        inputs = {"input_ids": self._padded(ids, config.pad_token_id or 0)}
        inputs["attention_mask"] = self._padded([np.ones(max(1, len(row)), np.int64) for row in ids], 0)
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = self._padded(
                [row for one in windows for row in np.split(one.types, one.cuts)], 0
            )
        return inputs

    def _padded(self, rows: Sequence[Any], filler: int) -> Any:
        out = np.full((len(rows), max(1, *map(len, rows))), filler, np.int64)
        for row, values in zip(out, rows, strict=True):
            row[: len(values)] = values
        return torch.from_numpy(out).to(self.module.device)
