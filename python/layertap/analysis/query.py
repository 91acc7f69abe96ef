from layertap.analysis.raw_text import encode_word as encode_word  # MOVED
