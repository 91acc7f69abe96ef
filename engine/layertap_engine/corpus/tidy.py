from layertap_engine.corpus.fast_path import parse_in_kernels as read_tidy  # MOVED  # noqa
