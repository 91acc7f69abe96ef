"""The two ways to run the pipeline: into a store's missing parts, or into memory."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from layertap_engine.corpus.corpus import Corpus
from layertap_engine.options import Reading
from layertap_engine.pipeline.compute import Advance, Result, compute
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.survey import Survey
from layertap_engine.store.commit import commit_part
from layertap_engine.store.contents import MemoryContents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.manifest import Part, Request
from layertap_engine.store.summary import Summary


def run_parts(extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance) -> None:
    """Compute and commit some parts of a claimed store. Reads nothing but its records."""
    with closing(compute(extractor, map(store.blocks, parts), advance)) as results:
        for part in parts:
            commit_part(store, part, _until_none(results))


def _until_none(results: Iterator[Result | None]) -> Iterator[Result]:
    while result := next(results):
        yield result


def run_in_memory(extractor: Extractor, corpus: Corpus, reading: Reading) -> MemoryContents:
    survey = Survey(extractor, Request(extractor.model.card, extractor.options, "arrow", (), reading), lambda _: None)
    surveyed = list(survey.read(corpus))
    blocks = [survey.schema.conform(block) for block, _ in surveyed]
    part = Part(sum(map(len, blocks)), sum(int(rows.sum()) for _, rows in surveyed), records_xxh3_128="")
    batches, summary = [], Summary.empty(extractor.columns, extractor.width)
    for rows, its_summary in filter(None, compute(extractor, [blocks], lambda rows, tokens: None)):
        batches.append(rows)
        summary.add(its_summary)
    return MemoryContents(survey.manifest([part], corpus, part_rows=None), blocks, batches, summary)
