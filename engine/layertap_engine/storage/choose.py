from layertap_engine.storage.storage import storage_at as storage_at  # MOVED
