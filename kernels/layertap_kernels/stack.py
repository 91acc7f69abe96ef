from layertap_kernels.featurize import Stack as Stack  # MOVED
