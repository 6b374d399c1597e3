"""The default of `host_gib`, on a machine of 256 GiB whose /proc, /sys and /dev are files."""

import pytest

from kvblend import host_memory
from kvblend.config import Settings, parse_config
from kvblend.host_memory import get_default_host_gib

GIB = 2**30
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n"


def make_cgroup_files(membership, mounts, limits):
    files = {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    return files | {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}


def make_gpu_files(num_in_machine, num_visible):
    devices = [("0x10de", "0x030200")] * num_in_machine
    devices += [("0x10de", "0x068000"), ("0x1a03", "0x030000")]  # an NVSwitch, and a BMC's display
    files = {f"dev/nvidia{suffix}": "" for suffix in ("ctl", "-uvm", *range(num_visible))}
    for index, (vendor_id, class_id) in enumerate(devices):
        files[f"sys/bus/pci/devices/{index}/vendor"] = vendor_id
        files[f"sys/bus/pci/devices/{index}/class"] = class_id
    return files


def make_container_files(limit):
    return make_cgroup_files("0::/", V2_MOUNT, {"memory.max": limit})


CASES = {  # the files, the engine's number of workers, and the expected GiB
    "no cgroup": ({}, 1, 64),
    "workers on a CPU": ({}, 4, 16),
    "v2 without a limit": (make_container_files("max"), 1, 64),
    "v2 in a container": (make_container_files(32 * GIB), 2, 4),
    "a limit above the machine's memory": (make_container_files(512 * GIB), 1, 64),
    "v2 with a lower limit on an ancestor": (
        make_cgroup_files(
            "0::/a/b:c", V2_MOUNT, {"a/memory.high": 16 * GIB, "a/b:c/memory.max": 64 * GIB}
        ),
        1,
        4,
    ),
    "v1 beside v2": (
        make_cgroup_files(
            "4:memory:/a\n1:cpu:/b\n0::/",
            V2_MOUNT + V1_MOUNT.format("/"),
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/a/memory.limit_in_bytes": 8 * GIB,
                "memory/b/memory.limit_in_bytes": GIB,
            },
        ),
        1,
        2,
    ),
    "v1 in a container, with a limit outside its mount": (
        make_cgroup_files(
            "4:memory:/task/container",
            V1_MOUNT.format("/task/container"),
            {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {12 * GIB}"},
        ),
        1,
        3,
    ),
    "an engine on one of 8 GPUs": (make_gpu_files(8, 8), 1, 8),
    "an engine on all 8 GPUs": (make_gpu_files(8, 8), 8, 8),
    "a container without a limit on one of 8 GPUs": (make_gpu_files(8, 1), 1, 8),
    "a limit for two of 8 GPUs": (make_gpu_files(8, 2) | make_container_files(48 * GIB), 1, 6),
}


@pytest.mark.parametrize("case", CASES)
def test_a_worker_gets_its_part_of_a_quarter(case, tmp_path, monkeypatch):
    files, num_workers, expected_gib = CASES[case]
    monkeypatch.setattr(host_memory, "_get_machine_bytes", lambda: 256 * GIB)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_default_host_gib(num_workers, tmp_path) == expected_gib


def test_the_setting_overrides_the_default():
    assert parse_config(Settings, {}).host_gib == get_default_host_gib() > 0
    assert parse_config(Settings, {"host_gib": 0}).host_gib == 0
