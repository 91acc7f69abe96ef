from layertap_engine.storage.client import download as download  # MOVED
