"""`layertap.finetune`: check the flags, read the task's examples, train, test and save."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from layertap.analysis.raw_text import open_records
from layertap.analysis.results import Sizes
from layertap.analysis.saving import Saver
from layertap.analysis.training import torch_device
from layertap.flags.shared import StudyFlags
from layertap.flags.studies import FinetuneFlags
from layertap.views.compatibility import warn_of_overlap
from layertap_engine.config.ablations import parse_ablations
from layertap_engine.config.choices import TEMPLATE, Inputs, PathLike
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.config.options import Options
from layertap_engine.corpus.paths import is_list_of_paths
from layertap_engine.corpus.record import Record
from layertap_engine.models.loading.hub import locate
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import quietly
from layertap_engine.pipeline.settle import settle_options
from layertap_engine.system.cpus import usable_threads
from layertap_engine.system.errors import InputError, require
from layertap_engine.tokenize.tokenizer import Tokenizer
from .answering import SQUAD_FORMAT, AnsweringTask
from .checkpoint import CheckpointFolder
from .choosing import MultipleChoiceTask, choice_format
from .coreference import CoreferenceTask, mention_format
from .examples import ExampleFormat, read_examples
from .labelled import labelled_task
from .results import Epoch, FileScores, Finetuned, Scores
from .summaries import SelectionTask, SummarisationTask, article_format, document_format
from .task import Example, FinetuneTask, Splits, complete_splits, hash_splits


@takes(FinetuneFlags)
def finetune(flags: FinetuneFlags) -> Finetuned:
    """Train a whole model on a task, save it in the folder `output`, and test it.

    A `target` with a value for each word is tagged, and one with a value for each record is classified. Without a
    target or a `task`, the corpus holds questions in SQuAD's format. After an interruption, the same call resumes.
    """
    ablate = parse_ablations(flags.ablate)
    _check_flags(flags, ablate)
    require("torch", "Fine-tuning trains a network")
    transformers = require("transformers", "Fine-tuning trains a network")
    from .modules import make_module
    from .training import StateFile, Trainer, run_key, torch_session, train

    saver = Saver(StudyFlags.of(flags, output=None))  # here `output` is the checkpoint, and not a JSON file
    device = torch_device(flags.device)
    folder = CheckpointFolder(flags.output, overwrite=flags.overwrite)
    model = load_model(flags.model, flags.revision)
    _check_model(model, flags, ablated=bool(ablate))
    # The checkpoint is for transformers, so it is trained on the tokens that its tokenizer gives there.
    options = settle_options(model, ExtractorFlags(ablate=ablate, max_length=flags.max_length, start_token=TEMPLATE))
    model_folder = locate(model.card.name, model.card.revision)[0]

    with quietly(transformers.logging):
        task = _read_task(flags, model.tokenizer, options, model_folder)
        with torch_session(flags.seed, device, flags.threads or usable_threads()):
            module = make_module(model_folder, task, model.tokenizer, flags, keep_positions=not options.ablate)
            trainer = Trainer(module, task, flags, device)
            key = run_key(task, flags, model.card.hash, options.ablate, device)
            state_file = StateFile(trainer, folder, key)
            state_file.resume(overwrite=flags.overwrite)
            train(trainer, state_file, partial(folder.save_model, module, model_folder), quiet=flags.quiet)
            test_scores = trainer.evaluate(task.splits.test)
            file_scores = [trainer.evaluate(split) for split in task.splits.test_files]

    result = _result(
        flags,
        task,
        model=model.card.name,
        ablate=options.ablate,
        heads=module.config.num_attention_heads if flags.depth else None,
        epochs=trainer.state.epochs,
        best_epoch=trainer.state.best_epoch,
        test_scores=test_scores,
        file_scores=file_scores,
    )
    folder.finish(result)
    return saver.save(result)


def _check_flags(flags: FinetuneFlags, ablate: Sequence[str]) -> None:
    if (flags.inputs is None) == (flags.train is None):
        raise InputError("Give one input, to be split by text, or else --train with --dev and --test.")
    if not (isinstance(flags.learning_rate, int | float) and 0 < flags.learning_rate < math.inf):
        raise InputError(
            f"--learning-rate cannot be {flags.learning_rate!r}. Give a small positive number, such as 5e-5."
        )
    if others := [name for name in ablate if name != "position"]:
        raise InputError(f"Fine-tuning can --ablate only position. To take {others[0]} away, use extract.")
    if not isinstance(flags.model, str | os.PathLike):
        raise InputError("Fine-tuning loads the model itself. Save the module, and give its folder.")


def _check_model(model: Model, flags: FinetuneFlags, *, ablated: bool) -> None:
    if model.has_adapter:
        raise InputError(f"{model.card.name} has an adapter. Merge it with peft's merge_and_unload before fine-tuning.")
    """Refuse a model that cannot do what the flags ask for."""
    name = model.card.name
    if ablated and model.network_for("--ablate position").attention(1).rotary:
        raise InputError(
            f"{name} has rotary positions inside its attention, which no checkpoint can leave out. "
            "Fine-tune it without --ablate, or use a model such as BERT."
        )
    if flags.task == "coreference" and model.weights and model.weights.causal:
        raise InputError(f"{name} is causal, so a candidate cannot see a later mention. Use a model such as BERT.")
    if flags.heads and not flags.depth:
        raise InputError("--heads is for a new encoder. Give its --depth too.")
    if flags.depth and (flags.task == "summarise" or not model.network_for("--depth").embeddings.positions):
        raise InputError("--depth needs a model with position embeddings, such as BERT, and a task with no decoder.")
    if flags.heads and model.card.width % flags.heads:
        raise InputError(f"--heads cannot be {flags.heads}. Give a number that divides the width, {model.card.width}.")


def _read_task(flags: FinetuneFlags, tokenizer: Tokenizer, options: Options, model_folder: Path) -> FinetuneTask:
    """Choose the task that the flags ask for, and read and tokenize its examples."""
    kind = "answer" if flags.task == "auto" and not flags.target else flags.task
    if kind in ("auto", "classify", "tag"):
        if not flags.target:
            raise InputError(f"--task {kind} needs labels. Name their column with --target.")
        records = _read_splits(flags, partial(_read_records, flags), lambda one: repr((one.content, one.pair)))
        return labelled_task(records, flags.target, tokenizer, options, kind)

    unused_flags = ["pair_column", "group_by"]
    if kind == "answer":
        unused_flags += ["text_column", "target"]
    if given := flags.changed(unused_flags):
        message = f"--{given[0]} does not apply to --task {kind}."
        raise InputError(f"{message} {SQUAD_FORMAT.description}" if flags.task == "auto" else message)

    def read(example_format: ExampleFormat[Example], text_of: Callable[[Example], str]) -> Splits[list[Example]]:
        return _read_splits(flags, lambda inputs: read_examples(inputs, flags, example_format), text_of)

    match kind:
        case "choose":
            choices = read(choice_format(flags.text_column, flags.target), lambda one: one.context)
            return MultipleChoiceTask(choices, tokenizer, options.max_length)
        case "coreference":
            mentions = read(mention_format(flags.text_column, flags.target), lambda one: one.text)
            return CoreferenceTask(mentions, tokenizer, options.max_length)
        case "select":
            documents = read(document_format(flags.text_column, flags.target), lambda one: " ".join(one.sentences))
            return SelectionTask(documents, tokenizer, options.max_length)
        case "summarise":
            articles = read(article_format(flags.text_column, flags.target), lambda one: one.text)
            return SummarisationTask(articles, tokenizer, options.max_length, model_folder)
        case _:
            questions = read(SQUAD_FORMAT, lambda one: one.context)
            return AnsweringTask(questions, tokenizer, options.max_length)


def _read_records(flags: FinetuneFlags, inputs: Inputs) -> list[Record]:
    with open_records(inputs, flags) as read:
        return list(read())


def _read_splits(
    flags: FinetuneFlags, read: Callable[[Inputs], list[Example]], text_of: Callable[[Example], str]
) -> Splits[list[Example]]:
    """Read the splits that are given, hold out those that are not, and warn of texts that are in two of them."""
    test_files = [read(file) for file in _test_files(flags)]
    test: list[Example] | None
    if test_files:
        test = [example for examples in test_files for example in examples]
    else:
        test = None if flags.test is None else read(flags.test)
    corpus = flags.train if flags.inputs is None else flags.inputs
    assert corpus is not None  # `_check_flags` requires one of the two
    train = read(corpus)
    dev = None if flags.dev is None else read(flags.dev)
    train, dev, test = complete_splits(train, dev, test, text_of, flags.seed)

    def texts(examples: list[Example]) -> pa.ChunkedArray:
        return pa.chunked_array([[text_of(example) for example in examples]], pa.large_string())

    train_texts, dev_texts, test_texts = texts(train), texts(dev), texts(test)
    warn_of_overlap(test_texts, train_texts, "train")
    warn_of_overlap(test_texts, dev_texts, "dev")
    warn_of_overlap(dev_texts, train_texts, "train", "dev")
    return Splits(train, dev, test, test_files)


def _test_files(flags: FinetuneFlags) -> list[PathLike]:
    """Return the test files that are also scored one by one. There are none unless --test names several files."""
    files = list(flags.test) if isinstance(flags.test, list | tuple) else []
    return files if len(files) > 1 and is_list_of_paths(files) else []


def _result(
    flags: FinetuneFlags,
    task: FinetuneTask,
    *,
    model: str,
    ablate: tuple[str, ...],
    heads: int | None,
    epochs: Sequence[Epoch],
    best_epoch: int,
    test_scores: Scores,
    file_scores: Sequence[Scores],
) -> Finetuned:
    splits = task.splits
    files = zip(_test_files(flags), splits.test_files, file_scores, strict=True)
    return Finetuned(
        model=model,
        output=os.fspath(flags.output),
        task=task.name,
        target=flags.target,
        ablate=ablate,
        seed=flags.seed,
        batch_size=flags.batch_size,
        learning_rate=flags.learning_rate,
        examples=Sizes(splits.train.examples, splits.dev.examples, splits.test.examples),
        metric=task.metric,
        epochs=tuple(epochs),
        best_epoch=best_epoch,
        test=test_scores,
        majority=splits.test.baseline["accuracy"] if task.name in ("classification", "tagging") else None,
        baseline=task.baseline,
        baseline_test=splits.test.baseline,
        tests=tuple(FileScores(str(file), split.examples, scores, split.baseline) for file, split, scores in files),
        data=hash_splits([splits.train, splits.test]),
        depth=flags.depth,
        heads=heads,
    )
