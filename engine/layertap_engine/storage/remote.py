from layertap_engine.storage.storage import RemoteStorage as RemoteStorage  # MOVED
