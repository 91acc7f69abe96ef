from layertap_kernels.tiles import (
    register_rate as register_rate,  # MOVED
    usable_tiles as usable_tiles,  # MOVED
)
