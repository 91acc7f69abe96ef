from layertap_engine.corpus.cells import (
    changed_as_float as spoilt_as_float,  # MOVED  # noqa
    may_be_a_numbering as may_be_a_numbering,  # MOVED
    names_a_code as names_a_code,  # MOVED
    names_a_quantity as names_a_quantity,  # MOVED
    numbers_in as numbers_in,  # MOVED
    trimmed_texts as trimmed_texts,  # MOVED
    words_of_name as words_of_name,  # MOVED
)
