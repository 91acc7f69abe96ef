"""Multiple choice: which of some endings follows a context."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile

import numpy as np

from layertap_engine.config.names import find_name
from layertap_engine.tokenize.tokenizer import Tokenizer
from .examples import BadExample, Fields, Layout
from .results import TaskName
from .task import Encoded, Head, Window, require_room, warn_of_truncation

_CONTEXTS = "context", "sent1", "ctx", "text"
_SHAPE = (
    "Multiple choice needs SWAG's columns, or context, endings and label. The endings are a list, or the columns "
    "ending0, ending1 and so on. The label counts from 0, or as those columns do, or is a letter."
)


@dataclass(frozen=True)
class Choice:
    context: str
    endings: tuple[str, ...]
    label: int


def choices_in(text: str | None, target: str | None) -> Layout[Choice]:
    contexts = [text] if text else _CONTEXTS
    return Layout("example", contexts, _SHAPE, partial(_choice, contexts, target or "label"))


def _choice(contexts: Sequence[str], target: str, fields: Fields) -> Choice:
    first = 1 if find_name("ending1", fields.values) and not find_name("ending0", fields.values) else 0
    columns = list(takewhile(lambda name: find_name(name, fields.values), (f"ending{at}" for at in count(first))))
    while columns[2:] and fields.find(columns[-1]) is None:  # this row has fewer
        columns.pop()
    given = list(map(fields.text, columns)) or fields.get("endings", "choices")
    if not isinstance(given, list) or len(given) < 2:
        raise BadExample(f"has the endings {given!r:.60}, and needs two or more. {_SHAPE}")
    context, start = fields.text(*contexts), ""
    if fields.find("sent2") and context == fields.find("sent1"):  # SWAG's endings share their subject
        start = fields.text("sent2").strip() + " "
    endings, label = tuple(start + fields.as_text(one, "endings") for one in given), str(fields.get(target)).strip()
    is_letter = len(label) == 1 and label.isascii() and label.isalpha()
    number = ord(label.upper()) - ord("A") if is_letter else fields.as_number(label, target) - first
    if not 0 <= number < len(endings):
        raise BadExample(f"has the {target} {label:.20}, and {len(endings)} endings. Count them from {first}.")
    return Choice(context, endings, number)


class Choosing:
    """The model reads the context with each ending as a pair. The longer of the two is truncated."""

    name: TaskName = "multiple choice"
    head: Head = "MultipleChoice"
    metric = "accuracy"
    baseline: str | None = "a random ending"

    def __init__(self, splits: Sequence[list[Choice]], tokenizer: Tokenizer, max_length: int) -> None:
        require_room(tokenizer, max_length, "a context and an ending")
        self.classes = ["ending"]
        self.splits = [_encode(split, tokenizer, max_length) for split in splits]


def _encode(choices: list[Choice], tokenizer: Tokenizer, max_length: int) -> Encoded:
    windows, cut = [], 0
    for one in choices:
        whole = tokenizer([one.context] * len(one.endings), one.endings, special=True)
        tokens, cut = whole.truncated(max_length), cut + bool(whole.lengths.max() > max_length)
        windows.append(Window(tokens.ids, tokens.types, np.array(one.label), tokens.offsets[1:-1].tolist()))
    warn_of_truncation(cut, "examples", max_length)
    labels, chance = [one.label for one in choices], float(np.mean([1 / len(one.endings) for one in choices]))
    return Encoded(
        len(choices),
        windows,
        lambda logits: {"accuracy": float(np.mean(np.equal(list(map(np.argmax, logits)), labels)))},
        {"accuracy": chance},
    )
