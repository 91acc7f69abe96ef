from layertap_engine.corpus.cells import parse_list as parse_list  # MOVED
