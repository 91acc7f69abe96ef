from layertap_kernels.cosines import cosines_with as cosines_with  # MOVED
