from layertap_engine.pipeline.progress import Waits as Waits  # MOVED
