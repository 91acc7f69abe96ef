"""`layertap.finetune`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from layertap.analysis.results import Sizes
from layertap.analysis.saving import Saver
from layertap.analysis.training import torch_device
from layertap.flags.shared import StudyFlags
from layertap.flags.studies import FinetuneFlags
from layertap.output.progress import progress
from layertap_engine.config.ablations import parse_ablations
from layertap_engine.config.choices import (
    TEMPLATE,
)
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractorFlags
from layertap_engine.models.loading.hub import locate
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.model import Model
from layertap_engine.models.torch_module import quietly
from layertap_engine.pipeline.settle import settle_options
from layertap_engine.system.errors import InputError, LayertapError, log
from layertap_engine.system.extras import require
from layertap_engine.system.hardware import torch_threads, usable_threads
from .checkpoint import CheckpointFolder
from .results import FileScores, Finetuned
from .sheet import finetune_sheet
from .task import digest_of
from .tasks import read_task, several_tests


@takes(FinetuneFlags)
def finetune(flags: FinetuneFlags) -> Finetuned:
    """Train a whole model on a task, save it in the folder `output`, and test it.

    A `target` with a value for each word is tagged, and one for each record is classified. Without a target or a
    `task`, the corpus holds questions in SQuAD's format. After an interruption, the same call goes on where it stopped.
    """
    if (flags.inputs is None) == (flags.train is None):
        raise InputError("Give one input, to be split by text, or else --train with --dev and --test.")
    if not (isinstance(flags.learning_rate, int | float) and 0 < flags.learning_rate < math.inf):
        raise InputError(
            f"--learning-rate cannot be {flags.learning_rate!r}. Give a small positive number, such as 5e-5."
        )
    ablate = parse_ablations(flags.ablate)
    if others := [name for name in ablate if name != "position"]:
        raise InputError(f"Fine-tuning can --ablate only position. To take {others[0]} away, use extract.")
    if not isinstance(flags.model, str | os.PathLike):
        raise InputError("Fine-tuning loads the model itself. Save the module, and give its folder.")
    torch, transformers = (require(name, "Fine-tuning trains a network") for name in ("torch", "transformers"))
    from .modules import make_module
    from .resuming import Resumer, run_key
    from .trainer import Trainer

    saver, device = Saver(StudyFlags.of(flags, output=None)), torch_device(flags.device)
    folder, loaded = CheckpointFolder(flags.output, overwrite=flags.overwrite), load_model(flags.model, flags.revision)
    _check_model(loaded, flags, ablated=bool(ablate))
    # The checkpoint is for transformers, so it learns from the tokens that its tokenizer gives there.
    running = ExtractorFlags(ablate=ablate, max_length=flags.max_length, start_token=TEMPLATE)
    card, options = loaded.card, settle_options(loaded, running)
    source = locate(card.name, card.revision)[0]
    with quietly(transformers.logging):
        job = read_task(flags, loaded.tokenizer, options, source)
    sizes = Sizes(*(split.examples for split in job.splits[:3]))

    with _seeded(torch, flags.seed, device, flags.threads or usable_threads()), quietly(transformers.logging):
        module = make_module(source, job, loaded.tokenizer, flags, positioned=not options.ablate)
        trainer = Trainer(module, job, flags, device)
        resumer = Resumer(trainer, folder, run_key(job, flags, card.hash, options.ablate, device != "cpu"))
        resumer.resume(overwrite=flags.overwrite)
        is_resumed = trainer.taken > 0
        course, heading = trainer.course, f"Training for {job.name} on {sizes.train:,} examples ({device})"
        with progress(heading, trainer.steps - trainer.taken, quiet=flags.quiet) as step:

            def tick(loss: float) -> None:
                step(1, f"epoch {len(course.epochs) + 1}, loss {loss:.3f}")
                resumer.save_if_due()

            for number in range(len(course.epochs) + 1, flags.epochs + 1):
                trainer.epoch(tick)
                if (best := course.best_epoch) == number:
                    folder.keep(module, source)
                resumer.save()
                score = course.epochs[-1].dev[job.metric]
                log.info("Epoch %d: dev %s %.4f. Epoch %d is in %s.", number, job.metric, score, best, folder.draft)
        trainer.go_back_to_best()
        if is_resumed:  # the interrupted run may have left another epoch there
            folder.keep(module, source)
        scores, *by_file = map(trainer.score, job.splits[2:])
    files = zip(several_tests(flags), job.splits[3:], by_file, strict=True)
    result = Finetuned(
        model=card.name,
        output=os.fspath(flags.output),
        task=job.name,
        target=flags.target,
        ablate=options.ablate,
        seed=flags.seed,
        batch_size=flags.batch_size,
        learning_rate=flags.learning_rate,
        examples=sizes,
        metric=job.metric,
        epochs=tuple(course.epochs),
        best_epoch=course.best_epoch,
        test=scores,
        majority=job.splits[2].baseline["accuracy"] if job.name in ("classification", "tagging") else None,
        baseline=job.baseline,
        baseline_test=job.splits[2].baseline,
        tests=tuple(FileScores(str(name), split.examples, own, split.baseline) for name, split, own in files),
        data=digest_of([job.splits[0], job.splits[2]]),
        depth=flags.depth,
        heads=module.config.num_attention_heads if flags.depth else None,
    )
    folder.finish(result)
    return saver.save(result, finetune_sheet)


def _check_model(model: Model, flags: FinetuneFlags, *, ablated: bool) -> None:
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
