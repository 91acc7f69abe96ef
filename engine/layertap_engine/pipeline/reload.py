from layertap_engine.pipeline.extractor import (
    reload_extractor as reload_extractor,  # MOVED
    reload_model as reload_model,  # MOVED
)
