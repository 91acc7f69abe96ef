from layertap_engine.tokenize.tokens import Alignment as Alignment  # MOVED
