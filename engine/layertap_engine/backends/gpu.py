from layertap_engine.backends.choose import likely_backend as likely_backend  # MOVED
