from layertap_kernels.cosines import TopScores as Best  # MOVED  # noqa
from layertap_kernels.cosines import cosines_with as cosines_with  # MOVED
