from layertap_engine.models.network import Tensor as Tensor  # MOVED
