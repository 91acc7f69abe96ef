from layertap_engine.corpus.raw_blocks import RawBlock as Stretch  # MOVED  # noqa
from layertap_engine.corpus.raw_blocks import in_memory as in_memory  # MOVED
from layertap_engine.corpus.raw_blocks import known_size as known_size  # MOVED
from layertap_engine.corpus.raw_blocks import size_of_raw_block as size_of_stretch  # MOVED  # noqa
from layertap_engine.corpus.raw_blocks import raw_blocks_of as stretches_of  # MOVED  # noqa
