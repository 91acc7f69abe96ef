from layertap_engine.tokenize.prompts import ChatTemplate as ChatTemplate  # MOVED
