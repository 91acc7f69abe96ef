import os

import pytest

from layertap_engine.system.cpus import usable_threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_threads_keep_to_the_affinity_mask():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert usable_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)
