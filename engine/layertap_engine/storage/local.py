from layertap_engine.storage.storage import LocalStorage as LocalStorage  # MOVED
