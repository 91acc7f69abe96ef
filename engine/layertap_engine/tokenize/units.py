from layertap_engine.tokenize.rows import tokens_with_rows as tokens_with_rows  # MOVED
