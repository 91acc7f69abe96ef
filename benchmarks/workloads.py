"""The race's corpora. Every contender reads the same file: one record on each line, words split by spaces."""

import random
from pathlib import Path

from layertap_engine.config.flags import CorpusFlags, ExtractorFlags
from layertap_engine.corpus.corpus import open_corpus
from layertap_engine.models.loading.load import load_model
from layertap_engine.pipeline.extractor import Extractor


def sample(path: Path, model: str, tokens: int) -> tuple[list[str], int]:
    """Draw about `tokens` tokens' worth of records by a fixed seed. Returns them in file order, and their true size.

    WikiText's headings are left out, and so are records longer than the model, which the peers cannot take.
    """
    with open_corpus(path, CorpusFlags()) as corpus:
        contents = [record.content for record in corpus.records()]
    lines = [" ".join(content.split() if isinstance(content, str) else content) for content in contents]
    lines = [line for line in lines if not (line.startswith("= ") and line.endswith(" ="))]
    loaded = load_model(model)
    as_the_peers = Extractor.of(ExtractorFlags(control_tokens="feed", start_token="template"), loaded)
    lengths = as_the_peers.tokenizer(lines, special=True).lengths
    chosen, total = [], 0
    for number in random.Random(0).sample(range(len(lines)), len(lines)):
        if total < tokens and lengths[number] <= loaded.max_length:
            chosen.append(number)
            total += int(lengths[number])
    return [lines[number] for number in sorted(chosen)], total
