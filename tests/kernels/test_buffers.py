import numpy as np

from layertap_kernels.arrays import aligned


def test_memory_is_reused_only_when_every_view_is_gone():
    first = aligned((300, 64), np.float32)
    address, view = first.ctypes.data, first[1:].view(np.int32)[:, :3]
    assert address % 64 == 0
    del first
    second = aligned((300, 64), np.float32)
    assert not np.shares_memory(view, second)
    del view
    assert aligned((299, 64), np.float32).ctypes.data == address
