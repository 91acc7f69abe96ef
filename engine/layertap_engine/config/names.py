from layertap_engine.config.choices import find_name as find_name  # MOVED
