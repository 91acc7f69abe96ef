from layertap_engine.system.errors import require as require  # MOVED
