from layertap_engine.system.cpus import map_ahead as ahead  # MOVED  # noqa
