"""The first pass over a corpus: filter it, count its rows, settle its schema, and hash what the rows stand for."""

import hashlib
from collections.abc import Callable, Iterator
from importlib.metadata import version

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.block import (
    BlockSchema,
    blocks_of,
    kept_words,
    place_of,
    text_columns,
    word_counts,
    word_spans,
)
from layertap_engine.corpus.corpus import Corpus, Skipped
from layertap_engine.corpus.filters import Filter
from layertap_engine.corpus.spans import SpanFinder
from layertap_engine.corpus.words import keeping_whole
from layertap_engine.store.manifest import Manifest, Part, Request
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.rows import count_rows, tokens_for_planning
from layertap_engine.tokenize.tokens import Tokens
from layertap_kernels.arrays import Ints
from .extractor import Extractor


class CorpusScan:
    def __init__(
        self,
        extractor: Extractor,
        request: Request,
        on_skip: Callable[[Skipped], object],
        after: pa.RecordBatch | None = None,
    ) -> None:
        """If it goes on `after` a store's last block, it keeps that one's columns."""
        self._extractor, self._request, self._on_skip = extractor, request, on_skip
        self._rule = keeping_whole(request.options.word_rule, extractor.tokenizer.fed_tokens)
        self._filter = Filter(request.reading, self._rule)
        self._skipped, self._first_skipped = 0, ""
        # One digest for each quantity, so that the hash does not depend on where blocks are cut.
        self._digests: dict[str, hashlib._Hash] = {}
        self.schema, self._after = BlockSchema(), after
        if after is not None:
            self.schema.add(after)

    def read(self, corpus: Corpus) -> Iterator[tuple[pa.RecordBatch, Ints]]:
        """Each block, and the number of rows of each of its records."""
        options, reading, tokenizer = self._request.options, self._request.reading, self._extractor.tokenizer
        spans = SpanFinder(options.spans, self._rule) if options.spans else None
        records = self._filter.apply(corpus.records(self._skip if reading.on_error == "skip" else None, spans))
        for block in blocks_of(records, self._rule):
            if self._after is not None and len(text_columns(block)) != len(text_columns(self._after)):
                raise InputError(
                    f"Of the store and {place_of(block, 0)}, only one has pairs of texts. Check --pair-column."
                )
            self.schema.add(block)
            self._notice_masks(block)
            tokens = tokens_for_planning(block, tokenizer, options)
            rows = count_rows(block, tokens, tokenizer, options)
            self._hash(block, tokens, rows)
            yield block, rows
        unmatched = self._filter.unmatched
        listed = ", ".join(unmatched[:20]) + (f" and {len(unmatched) - 20:,} more" if len(unmatched) > 20 else "")
        if not self._digests:
            if reading.words or reading.where:
                missed = f": no hits for {listed}" if unmatched else ""
                raise InputError(f"The filters keep nothing{missed}. Check --words, --match and --where.")
            raise InputError(f"No record can be read. {self._first_skipped}")
        if unmatched:
            log.warning("No hits for: %s.", listed)
        if self._skipped:
            log.warning(
                "Skipped %d bad records, which the store lists. The first: %s", self._skipped, self._first_skipped
            )

    def manifest(self, parts: list[Part], corpus: Corpus, part_rows: int | None) -> Manifest:
        digests = b"".join(name.encode() + digest.digest() for name, digest in sorted(self._digests.items()))
        return Manifest(
            **msgspec.structs.asdict(msgspec.structs.replace(self._request, inputs=corpus.inputs)),
            **self._extractor.load(),
            parts=tuple(parts),
            blank_lines=corpus.blank_lines,
            rows_hash=hashlib.sha256(self._request.options.unit.encode() + digests).hexdigest(),
            version=version("layertap"),
            part_rows=part_rows,
            skipped=self._skipped,
            unmatched_words=self._filter.unmatched,
            first_record=corpus.first_record,
            next_record=corpus.next_record,
        )

    def _notice_masks(self, block: pa.RecordBatch) -> None:
        extractor = self._extractor
        if extractor.options.control_tokens == "feed" or not (mask := extractor.tokenizer.roles.get("mask")):
            return
        typed = np.any([np.asarray(pc.match_substring(texts, mask)) for texts in text_columns(block)], axis=0)
        if typed.any():
            extractor.warn_once(
                "%s holds %s, which is read as text. To make it the mask token, give --control-tokens feed.",
                *(place_of(block, int(typed.argmax())), mask),
            )

    def _skip(self, skipped: Skipped) -> None:
        self._skipped, self._first_skipped = self._skipped + 1, self._first_skipped or skipped.reason
        self._on_skip(skipped)

    def _hash(self, block: pa.RecordBatch, tokens: Tokens | None, rows: Ints) -> None:
        options = self._request.options
        numbers = {"record": block["record"], "rows": rows}
        streams = {}
        for segment, texts in enumerate(text_columns(block)):
            numbers[f"length {segment}"] = pc.binary_length(texts)
            streams[f"text {segment}"] = "".join(texts.to_pylist()).encode()
        column = "span_rows" if options.unit == "span" else "words"
        if options.unit != "sentence" and (kept := kept_words(block, column)) is not None:
            numbers["kept"] = kept
        if options.unit in ("word", "span"):
            numbers["words"] = word_counts(block, column)
            numbers["start"], numbers["end"], segments = word_spans(block, column)
            numbers |= {"segment": segments} if options.unit == "span" else {}
        elif tokens is not None:
            chosen = ~tokens.special | (options.special == "keep")
            numbers |= {"id": tokens.ids[chosen], "start": tokens.starts[chosen], "end": tokens.ends[chosen]}
        streams |= {name: np.asarray(values, "<i8").tobytes() for name, values in numbers.items()}
        for name, stream in streams.items():
            self._digests.setdefault(name, hashlib.sha256()).update(stream)
