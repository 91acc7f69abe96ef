from layertap_engine.corpus.record import (
    Row as Row,  # MOVED
    check_value as check_value,  # MOVED
)
