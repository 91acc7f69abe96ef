"""The first pass over a corpus: count its rows, settle its schema, and hash what the rows stand for."""

import hashlib
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.block import word_counts, word_spans
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.store.manifest import Manifest, Part, Request
from layertap_engine.tokenize.rows import count_rows, fit_tokens
from layertap_kernels.arrays import Ints


class Survey:
    def __init__(self, extractor: Extractor) -> None:
        self._extractor = extractor
        self._schema = pa.schema([])
        # One digest for each quantity, so that the hash does not depend on where blocks are cut.
        self._digests = [hashlib.sha256() for _ in range(6)]

    def add(self, block: pa.RecordBatch) -> Ints:
        """Returns the number of rows of each record."""
        tokenizer, options = self._extractor.model.tokenizer, self._extractor.options
        self._schema = pa.unify_schemas([self._schema, block.schema], promote_options="permissive")
        rows = count_rows(block, tokenizer, options)
        quantities = [rows, pc.binary_length(block["text"])]
        if options.unit == "word":
            quantities += [word_counts(block), *word_spans(block)]
        elif options.unit == "token":
            tokens, _ = fit_tokens(block, tokenizer, options)
            kept = ~tokens.special | (options.special == "keep")
            quantities += [tokens.ids[kept], tokens.starts[kept], tokens.ends[kept]]
        streams = [
            "".join(block["text"].to_pylist()).encode(),
            *(np.asarray(one, "<i8").tobytes() for one in quantities),
        ]
        for digest, stream in zip(self._digests, streams, strict=False):
            digest.update(stream)
        return rows

    @property
    def schema(self) -> pa.Schema:
        """Holds every block. A column that never had a value is typed as strings, which every reader takes."""
        return pa.schema(map(_typed, self._schema))

    def manifest(self, request: Request, parts: list[Part], blank_lines: int) -> Manifest:
        identity = hashlib.sha256(request.options.unit.encode() + b"".join(one.digest() for one in self._digests))
        choice = self._extractor.choice
        return Manifest(
            request,
            choice.backend.name,
            choice.error,
            tuple(parts),
            blank_lines,
            identity.hexdigest(),
            version("layertap"),
        )


def _typed(field: pa.Field) -> pa.Field:
    if field.name == "words":
        return field.with_type(pa.list_(pa.struct(map(_typed, field.type.value_type))))
    return field.with_type(pa.string()) if pa.types.is_null(field.type) else field
