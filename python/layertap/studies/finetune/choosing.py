"""Multiple choice as in SWAG: the model picks the ending that follows a context."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layertap_engine.config.choices import find_name
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Floats
from .examples import BadExample, ExampleFormat, Fields
from .results import Scores, TaskName
from .task import EncodedSplit, HeadName, ModelInput, Splits, require_room_for_pair, warn_of_truncation

_CONTEXT_NAMES = ("context", "sent1", "ctx", "text")
_DESCRIPTION = (
    "Multiple choice needs SWAG's columns, or context, endings and label. The endings are a list, or the columns "
    "ending0, ending1 and so on. The label counts from 0, or as those columns do, or is a letter."
)


@dataclass(frozen=True)
class Choice:
    context: str
    endings: tuple[str, ...]
    label: int
    """The number of the correct ending, from 0."""


def choice_format(text_column: str | None, target: str | None) -> ExampleFormat[Choice]:
    context_names = [text_column] if text_column else _CONTEXT_NAMES
    parse = partial(_parse_choice, context_names, target or "label")
    return ExampleFormat("example", context_names, _DESCRIPTION, parse)


def _parse_choice(context_names: Sequence[str], target: str, fields: Fields) -> Choice:
    counts_from_one = find_name("ending1", fields.values) and not find_name("ending0", fields.values)
    first_number = 1 if counts_from_one else 0
    given = _endings_in_columns(fields, first_number) or fields.require("endings", "choices")
    if not isinstance(given, list) or len(given) < 2:
        raise BadExample(f"has the endings {given!r:.60}, and needs two or more. {_DESCRIPTION}")

    context = fields.text(*context_names)
    prefix = ""
    if fields.find("sent2") and context == fields.find("sent1"):  # in SWAG, sent2 is the start of every ending
        prefix = fields.text("sent2").strip() + " "
    endings = tuple(prefix + fields.as_text(ending, "endings") for ending in given)

    label = str(fields.require(target)).strip()
    is_letter = len(label) == 1 and label.isascii() and label.isalpha()
    number = ord(label.upper()) - ord("A") if is_letter else fields.as_integer(label, target) - first_number
    if not 0 <= number < len(endings):
        raise BadExample(f"has the {target} {label:.20}, and {len(endings)} endings. Count them from {first_number}.")
    return Choice(context, endings, number)


def _endings_in_columns(fields: Fields, first_number: int) -> list[str]:
    """Return the texts of the columns ending0, ending1 and so on. A row with fewer endings leaves the last empty."""
    columns: list[str] = []
    while find_name(column := f"ending{first_number + len(columns)}", fields.values):
        columns.append(column)
    while len(columns) > 2 and fields.find(columns[-1]) is None:
        columns.pop()
    return [fields.text(column) for column in columns]


class MultipleChoiceTask:
    """The model reads the context with each ending, as a pair. If a pair is too long, its longer text is truncated."""

    name: TaskName = "multiple choice"
    head: HeadName = "MultipleChoice"
    metric = "accuracy"
    baseline: str | None = "a random ending"

    def __init__(self, splits: Splits[list[Choice]], tokenizer: Tokenizer, max_length: int) -> None:
        require_room_for_pair(tokenizer, max_length, "a context and an ending")
        self.classes = ["ending"]
        self._tokenizer = tokenizer
        self._max_length = max_length
        self.splits = splits.map(self._encode)

    def _encode(self, choices: list[Choice]) -> EncodedSplit:
        inputs = []
        truncated = 0
        for choice in choices:
            whole = self._tokenizer([choice.context] * len(choice.endings), choice.endings, special=True)
            if whole.lengths.max() > self._max_length:
                truncated += 1
            tokens = whole.truncated(self._max_length)
            cuts = tokens.offsets[1:-1].tolist()
            inputs.append(ModelInput(tokens.ids, tokens.types, np.array(choice.label), cuts))
        warn_of_truncation(truncated, "examples", self._max_length)
        gold = [choice.label for choice in choices]

        def score(logits: Sequence[Floats]) -> Scores:
            predicted = [np.argmax(by_ending) for by_ending in logits]
            return {"accuracy": float(np.mean(np.equal(predicted, gold)))}

        random_accuracy = float(np.mean([1 / len(choice.endings) for choice in choices]))
        return EncodedSplit(len(choices), inputs, score, {"accuracy": random_accuracy})
