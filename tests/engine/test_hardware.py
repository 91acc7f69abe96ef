import os

import pytest

from layertap_engine import hardware


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({}, []),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, []),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/cpu.max": "800000 100000\n",
                "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
            },
            [8, 2.5],
        ),
        (
            {
                "proc/self/cgroup": "3:cpuset:/other\n2:cpu,cpuacct:/docker/abc\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
                "sys/fs/cgroup/cpu/docker/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/docker/cpu.cfs_period_us": "100000\n",
            },
            [3],
        ),
    ],
)
def test_cgroup_quotas(tmp_path, files, quotas):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(hardware.cgroup_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "threads"), [([], 6), ([8], 6), ([8, 2.5], 3), ([0.1], 1)])
def test_threads_are_the_least_of_affinity_and_quota(monkeypatch, quotas, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(hardware, "cgroup_quotas", lambda root: quotas)
    assert hardware.usable_threads() == threads
