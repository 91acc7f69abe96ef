"""`layertap.finetune`."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from layertap.alignment import warn_of_overlap
from layertap.corpora import CorpusReader
from layertap.finetuning.answering import Answering
from layertap.finetuning.checkpoint import CheckpointFolder
from layertap.finetuning.labelled import labelled_task
from layertap.finetuning.results import Epoch, Finetuned
from layertap.finetuning.squad import read_questions
from layertap.finetuning.task import Item, Task, complete_splits
from layertap.probing.results import Sizes
from layertap.progress import progress
from layertap.saving import Saver
from layertap.training import torch_device
from layertap_engine.ablations import Ablate, parse_ablations
from layertap_engine.corpus.corpus import Inputs
from layertap_engine.corpus.paths import PathLike
from layertap_engine.corpus.record import Record
from layertap_engine.errors import InputError, LayertapError
from layertap_engine.extras import require
from layertap_engine.models.families import FAMILIES
from layertap_engine.models.hub import locate
from layertap_engine.models.model import load_model
from layertap_engine.models.network import Network
from layertap_engine.models.torch_module import quietly
from layertap_engine.options import DEFAULT_MODEL, Device, InputFormat, OnError, check_positive, check_seed
from layertap_engine.pipeline.extractor import Extractor, make_extractor

log = logging.getLogger("layertap")


def finetune(
    inputs: Inputs | None = None,
    *,
    output: PathLike,
    train: Inputs | None = None,
    dev: Inputs | None = None,
    test: Inputs | None = None,
    target: str | None = None,
    model: PathLike = DEFAULT_MODEL,
    revision: str | None = None,
    ablate: Ablate = (),
    epochs: int = 3,
    batch_size: int = 32,
    learning_rate: float = 5e-5,
    max_length: int | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    input_format: InputFormat = "auto",
    encoding: str | None = None,
    on_error: OnError = "stop",
    plot: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Finetuned:
    """Train a whole model on a task, save it in the folder `output`, and test it. The keywords are the command's flags.

    A `target` with a value for each word is tagged, and one for each record is classified. Without a target, the corpus
    holds questions in SQuAD's format.
    """
    if (inputs is None) == (train is None):
        raise InputError("Give one input, to be split by text, or else --train with --dev and --test.")
    check_positive("epochs", epochs or 0)
    check_positive("batch-size", batch_size or 0)
    if not (isinstance(learning_rate, int | float) and 0 < learning_rate < math.inf):
        raise InputError(f"--learning-rate cannot be {learning_rate!r}. Give a small positive number, such as 5e-5.")
    ablate = parse_ablations(ablate)
    if others := [name for name in ablate if name != "position"]:
        raise InputError(f"Fine-tuning can --ablate only position. To take {others[0]} away, use extract.")
    if not isinstance(model, str | os.PathLike):
        raise InputError("Fine-tuning loads the model itself. Save the module, and give its folder.")
    torch, transformers = (require(name, "Fine-tuning trains a network") for name in ("torch", "transformers"))
    from layertap.finetuning.trainer import Trainer, load_with_head

    seed, saver, device = check_seed(seed), Saver(None, plot, overwrite=overwrite), torch_device(device)
    folder, reader = (
        CheckpointFolder(output, overwrite=overwrite),
        CorpusReader(text_column, pair_column, input_format, encoding, on_error),
    )
    loaded = load_model(model, revision)
    if ablate and not isinstance(loaded.body, Network):
        raise InputError(f"layertap cannot take the positions out of {loaded.card.name}. Use {FAMILIES}.")
    extractor = make_extractor(loaded, ablate=ablate, max_length=max_length, threads=threads)
    card, ablations = extractor.model.card, extractor.options.ablate
    task = _task([train if inputs is None else inputs, dev, test], target, reader, extractor, seed)
    source, sizes = locate(card.name, card.revision)[0], Sizes(*(split.examples for split in task.splits))

    with _seeded(torch, seed, extractor.threads), quietly(transformers.logging):
        module = load_with_head(source, card.name, task, positioned=not ablations)
        trainer = Trainer(module, task, epochs, batch_size, learning_rate, seed, device)
        done, best, weights = list[Epoch](), 0, {}
        with progress(
            f"Training for {task.name} on {sizes.train:,} examples ({device})", trainer.steps, quiet=quiet
        ) as step:
            for number in range(1, epochs + 1):
                loss = trainer.epoch(lambda loss: step(1, f"epoch {len(done) + 1}, loss {loss:.3f}"))
                done.append(Epoch(loss, trainer.score(task.splits[1])))
                if not best or done[-1].dev[task.metric] > done[best - 1].dev[task.metric]:
                    best, weights = number, {name: one.cpu().clone() for name, one in module.state_dict().items()}
                    folder.keep(module, source)
                log.info(
                    "Epoch %d: dev %s %.4f. Epoch %d is in %s.",
                    number,
                    task.metric,
                    done[-1].dev[task.metric],
                    best,
                    folder.draft,
                )
        module.load_state_dict(weights)
        scores = trainer.score(task.splits[2])
    result = Finetuned(
        model=card.name,
        output=os.fspath(output),
        task=task.name,
        target=target,
        ablate=ablations,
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
    return saver.save(result)


def _task(
    inputs: Sequence[Inputs | None], target: str | None, reader: CorpusReader, extractor: Extractor, seed: int
) -> Task:
    def splits(read: Callable[[Inputs], list[Item]], text: Callable[[Item], str]) -> list[list[Item]]:
        found = complete_splits([None if own is None else read(own) for own in inputs], text, seed)
        known, tuned, tested = (pa.chunked_array([list(map(text, own))], pa.large_string()) for own in found)
        warn_of_overlap(tested, known, "train")
        warn_of_overlap(tested, tuned, "dev")
        warn_of_overlap(tuned, known, "train", "dev")
        return found

    def records(own: Inputs) -> list[Record]:
        with reader.open(own) as read:
            return list(read())

    tokenizer, options = extractor.model.tokenizer, extractor.options
    if target is None:
        questions = splits(partial(read_questions, reader=reader), lambda question: question.context)
        return Answering(questions, tokenizer, options.max_length)
    return labelled_task(
        splits(records, lambda record: repr((record.content, record.pair))), target, tokenizer, options
    )


@contextmanager
def _seeded(torch: Any, seed: int, threads: int) -> Iterator[None]:
    """The caller's random state and thread count come back afterwards."""
    usual = torch.get_num_threads()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())), torch.enable_grad():
            torch.manual_seed(seed)
            torch.set_num_threads(threads)
            yield
    except torch.OutOfMemoryError:
        raise LayertapError("The GPU ran out of memory. Lower --batch-size or --max-length.") from None
    finally:
        torch.set_num_threads(usual)
