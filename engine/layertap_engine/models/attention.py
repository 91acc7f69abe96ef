from layertap_engine.models.network import SelfAttention as SelfAttention  # MOVED
