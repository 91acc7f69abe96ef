"""Choose the task that the flags ask for, and read its splits."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from layertap.analysis.corpora import open_records
from layertap.flags.studies import FinetuneFlags
from layertap.views.compatibility import warn_of_overlap
from layertap_engine.config.choices import Inputs, PathLike
from layertap_engine.config.options import Options
from layertap_engine.corpus.paths import names_files
from layertap_engine.corpus.record import Record
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.tokenizer import Tokenizer
from .answering import Answering
from .choosing import Choosing, choices_in
from .coreference import Coreference, mentions_in
from .examples import Layout, read_examples
from .labelled import labelled_task
from .selecting import Selecting, documents_in
from .squad import QUESTIONS
from .summarising import Summarising, articles_in
from .task import Item, Task, complete_splits


def several_tests(flags: FinetuneFlags) -> list[PathLike]:
    """The files that are scored apart too."""
    files = list(flags.test) if isinstance(flags.test, list | tuple) else []
    return files if len(files) > 1 and names_files(files) else []


def read_task(flags: FinetuneFlags, tokenizer: Tokenizer, options: Options, source: Path) -> Task:
    """`source` is the model's folder."""

    def examples(layout: Layout[Item], text: Callable[[Item], str]) -> list[list[Item]]:
        return _splits(flags, partial(read_examples, flags=flags, layout=layout), text)

    asked = ("auto" if flags.target else "answer") if flags.task == "auto" else flags.task
    named, length = (flags.text_column, flags.target), options.max_length
    if asked in ("auto", "classify", "tag"):
        if not flags.target:
            raise InputError(f"--task {asked} needs labels. Name their column with --target.")
        records = _splits(flags, partial(_records, flags), lambda record: repr((record.content, record.pair)))
        return labelled_task(records, flags.target, tokenizer, options, asked)
    if unfit := flags.changed(["pair_column", "group_by", *(["text_column", "target"] if asked == "answer" else [])]):
        raise InputError(f"--{unfit[0]} does not apply to --task {asked}. {QUESTIONS.shape * (flags.task == 'auto')}")
    match asked:
        case "choose":
            return Choosing(examples(choices_in(*named), lambda one: one.context), tokenizer, length)
        case "coreference":
            return Coreference(examples(mentions_in(*named), lambda one: one.text), tokenizer, length)
        case "select":
            return Selecting(examples(documents_in(*named), lambda one: " ".join(one.sentences)), tokenizer, length)
        case "summarise":
            import transformers

            articles = examples(articles_in(*named), lambda one: one.text)
            decode = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False).decode
            return Summarising(articles, tokenizer, length, lambda ids: str(decode(ids, skip_special_tokens=True)))
    return Answering(examples(QUESTIONS, lambda one: one.context), tokenizer, length)


def _splits(
    flags: FinetuneFlags, read: Callable[[Inputs], list[Item]], text: Callable[[Item], str]
) -> list[list[Item]]:
    parts = list(map(read, several_tests(flags)))
    given: Sequence[Inputs | None] = flags.train if flags.inputs is None else flags.inputs, flags.dev
    test = [item for part in parts for item in part] if parts else None if flags.test is None else read(flags.test)
    found = complete_splits([*(None if one is None else read(one) for one in given), test], text, flags.seed)
    known, tuned, tested = (pa.chunked_array([list(map(text, split))], pa.large_string()) for split in found)
    warn_of_overlap(tested, known, "train")
    warn_of_overlap(tested, tuned, "dev")
    warn_of_overlap(tuned, known, "train", "dev")
    return [*found, *parts]


def _records(flags: FinetuneFlags, inputs: Inputs) -> list[Record]:
    with open_records(inputs, flags) as read:
        return list(read())
