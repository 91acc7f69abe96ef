"""`layertap.finetune`."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from layertap.analysis.corpora import open_records
from layertap.analysis.results import Sizes
from layertap.analysis.saving import Saver
from layertap.analysis.training import torch_device
from layertap.output.progress import progress
from layertap.views.compatibility import warn_of_overlap
from layertap_engine.config.ablations import Ablate, parse_ablations
from layertap_engine.config.choices import (
    Device,
    InputFormat,
    Inputs,
    Names,
    OnError,
    PathLike,
)
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.options import Options
from layertap_engine.corpus.record import Record
from layertap_engine.models.loading.hub import locate
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.torch_module import quietly
from layertap_engine.pipeline.settle import settle_options
from layertap_engine.system.errors import InputError, LayertapError, log
from layertap_engine.system.extras import require
from layertap_engine.system.hardware import torch_threads, usable_threads
from layertap_engine.tokenize.tokenizer import Tokenizer
from .answering import Answering
from .checkpoint import CheckpointFolder
from .flags import FinetuneFlags
from .labelled import labelled_task
from .results import Epoch, Finetuned
from .sheet import finetune_sheet
from .squad import read_questions
from .task import Item, Task, complete_splits


@takes(FinetuneFlags)
def finetune(
    inputs: Inputs | None = None,
    *,
    output: PathLike,
    train: Inputs | None = FinetuneFlags.train,
    dev: Inputs | None = FinetuneFlags.dev,
    test: Inputs | None = FinetuneFlags.test,
    target: str | None = FinetuneFlags.target,
    model: PathLike = FinetuneFlags.model,
    revision: str | None = FinetuneFlags.revision,
    ablate: Ablate = FinetuneFlags.ablate,
    epochs: int = FinetuneFlags.epochs,
    batch_size: int = FinetuneFlags.batch_size,
    learning_rate: float = FinetuneFlags.learning_rate,
    max_length: int | None = FinetuneFlags.max_length,
    seed: int = FinetuneFlags.seed,
    device: Device = FinetuneFlags.device,
    threads: int | None = FinetuneFlags.threads,
    text_column: str | None = FinetuneFlags.text_column,
    pair_column: str | None = FinetuneFlags.pair_column,
    columns: Names | None = FinetuneFlags.columns,
    sheet: str | None = FinetuneFlags.sheet,
    input_format: InputFormat = FinetuneFlags.input_format,
    encoding: str | None = FinetuneFlags.encoding,
    on_error: OnError = FinetuneFlags.on_error,
    plot: PathLike | None = FinetuneFlags.plot,
    overwrite: bool = FinetuneFlags.overwrite,
    quiet: bool = FinetuneFlags.quiet,
) -> Finetuned:
    """Train a whole model on a task, save it in the folder `output`, and test it.

    A `target` with a value for each word is tagged, and one for each record is classified. Without a target, the corpus
    holds questions in SQuAD's format.
    """
    flags = FinetuneFlags.of(locals())
    if (inputs is None) == (train is None):
        raise InputError("Give one input, to be split by text, or else --train with --dev and --test.")
    if not (isinstance(learning_rate, int | float) and 0 < learning_rate < math.inf):
        raise InputError(f"--learning-rate cannot be {learning_rate!r}. Give a small positive number, such as 5e-5.")
    ablate = parse_ablations(ablate)
    if others := [name for name in ablate if name != "position"]:
        raise InputError(f"Fine-tuning can --ablate only position. To take {others[0]} away, use extract.")
    if not isinstance(model, str | os.PathLike):
        raise InputError("Fine-tuning loads the model itself. Save the module, and give its folder.")
    torch, transformers = (require(name, "Fine-tuning trains a network") for name in ("torch", "transformers"))
    from .trainer import Trainer, load_with_head

    seed, saver, device = flags.seed, Saver(flags.but(output=None)), torch_device(device)
    folder, loaded = CheckpointFolder(output, overwrite=overwrite), load_model(model, revision)
    if ablate and ((own := loaded.network_for("--ablate position").attention(1)).rotary or own.relative_bias):
        raise InputError(
            f"{loaded.card.name} has positions inside its attention, which no checkpoint can leave out. "
            "Fine-tune it without --ablate, or use a model such as BERT."
        )
    card, options = loaded.card, settle_options(loaded, ExtractFlags(ablate=ablate, max_length=max_length))
    task = _task([train if inputs is None else inputs, dev, test], flags, loaded.tokenizer, options)
    source, sizes = locate(card.name, card.revision)[0], Sizes(*(split.examples for split in task.splits))

    with _seeded(torch, seed, device, threads or usable_threads()), quietly(transformers.logging):
        module = load_with_head(source, card.name, task, positioned=not options.ablate)
        trainer = Trainer(module, task, epochs, batch_size, learning_rate, seed, device)
        done, best, weights = list[Epoch](), 0, {}
        heading = f"Training for {task.name} on {sizes.train:,} examples ({device})"
        with progress(heading, trainer.steps, quiet=quiet) as step:
            for number in range(1, epochs + 1):
                loss = trainer.epoch(lambda loss: step(1, f"epoch {len(done) + 1}, loss {loss:.3f}"))
                done.append(Epoch(loss, trainer.score(task.splits[1])))
                if not best or done[-1].dev[task.metric] > done[best - 1].dev[task.metric]:
                    best, weights = number, {name: one.cpu().clone() for name, one in module.state_dict().items()}
                    folder.keep(module, source)
                score = done[-1].dev[task.metric]
                log.info("Epoch %d: dev %s %.4f. Epoch %d is in %s.", number, task.metric, score, best, folder.draft)
        module.load_state_dict(weights)
        scores = trainer.score(task.splits[2])
    result = Finetuned(
        model=card.name,
        output=os.fspath(output),
        task=task.name,
        target=target,
        ablate=options.ablate,
        seed=seed,
        batch_size=batch_size,
        learning_rate=learning_rate,
        examples=sizes,
        metric=task.metric,
        epochs=tuple(done),
        best_epoch=best,
        test=scores,
        majority=task.majority,
    )
    folder.finish(result)
    return saver.save(result, finetune_sheet)


def _task(inputs: Sequence[Inputs | None], flags: FinetuneFlags, tokenizer: Tokenizer, options: Options) -> Task:
    def splits(read: Callable[[Inputs], list[Item]], text: Callable[[Item], str]) -> list[list[Item]]:
        found = complete_splits([None if split is None else read(split) for split in inputs], text, flags.seed)
        known, tuned, tested = (pa.chunked_array([list(map(text, split))], pa.large_string()) for split in found)
        warn_of_overlap(tested, known, "train")
        warn_of_overlap(tested, tuned, "dev")
        warn_of_overlap(tuned, known, "train", "dev")
        return found

    def records(split: Inputs) -> list[Record]:
        with open_records(split, flags) as read:
            return list(read())

    if flags.target is None:
        questions = splits(partial(read_questions, flags=flags), lambda question: question.context)
        return Answering(questions, tokenizer, options.max_length)
    return labelled_task(
        splits(records, lambda record: repr((record.content, record.pair))), flags.target, tokenizer, options
    )


@contextmanager
def _seeded(torch: Any, seed: int, device: str, threads: int) -> Iterator[None]:
    """The caller's random state and thread count come back afterwards. No other GPU's generator is touched."""
    gpus = [torch.device(device).index or 0] if device != "cpu" else []
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad(), torch_threads(threads):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield
    except torch.OutOfMemoryError:
        raise LayertapError("The GPU ran out of memory. Lower --batch-size or --max-length.") from None
