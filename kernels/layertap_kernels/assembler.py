from layertap_kernels.tiles import register_rate as register_rate  # MOVED  # noqa
from layertap_kernels.tiles import usable_tiles as usable_tiles  # MOVED
