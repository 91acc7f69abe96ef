from layertap_engine.corpus.control_tokens import (
    TypedTokens as TypedTokens,  # MOVED
    begin_with as begin_with,  # MOVED
)
