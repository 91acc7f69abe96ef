from layertap_engine.corpus.values import (
    strings_of as strings_of,  # MOVED
    utf8_of as utf8_of,  # MOVED
)
