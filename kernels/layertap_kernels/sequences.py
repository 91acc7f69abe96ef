from layertap_kernels.ragged import count_up_to as count_up_to  # MOVED  # noqa
from layertap_kernels.ragged import first_copies as first_copies  # MOVED
