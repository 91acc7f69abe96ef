from layertap_engine.store.contents import Summary as Summary  # MOVED  # noqa
from layertap_engine.store.contents import moments_to_arrow as moments_to_arrow  # MOVED
from layertap_engine.store.contents import moments_from_arrow as moments_from_arrow  # MOVED
