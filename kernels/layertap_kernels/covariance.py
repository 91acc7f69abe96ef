from layertap_kernels.moments import Covariance as Covariance  # MOVED
