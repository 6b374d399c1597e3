"""The default of `host_gib`, from the memory of the machine and of this process's cgroup."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

HOST_MEMORY_SHARE = 0.25
_GPU_VENDOR_IDS = {"0x10de", "0x1002"}  # NVIDIA and AMD
_GPU_CLASS_PREFIXES = ("0x03", "0x12")  # display controllers and processing accelerators
_MIN_MOUNT_FIELDS = 10  # in a line of mountinfo
_LIMIT_FILE_NAMES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # v2, v2 and v1


@cache
def get_default_host_gib(num_workers: int = 1, root: Path = Path("/")) -> float:
    """One worker's part of `HOST_MEMORY_SHARE`. `num_workers` is the engine's, on this machine.

    Other engines may use the other GPUs, so each GPU counts as a worker. All GPUs of the machine
    share its memory, and those that have a device file here share the cgroup's limit.
    """
    num_visible_gpus = len(list(root.glob("dev/nvidia[0-9]*")))
    num_workers = max(num_workers, num_visible_gpus, 1)
    num_bytes = _get_machine_bytes() / max(num_workers, _count_machine_gpus(root))
    for limit_bytes in _list_cgroup_limits(root):
        num_bytes = min(num_bytes, limit_bytes / num_workers)
    return HOST_MEMORY_SHARE * num_bytes / 2**30


def _get_machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _count_machine_gpus(root: Path) -> int:
    """A container sees every PCI device, including the GPUs that it cannot use."""
    return sum(
        _read_text(device / "vendor") in _GPU_VENDOR_IDS
        and _read_text(device / "class").startswith(_GPU_CLASS_PREFIXES)
        for device in root.glob("sys/bus/pci/devices/*")
    )


def _list_cgroup_limits(root: Path) -> Iterator[int]:
    """In bytes. Without a limit, v2 has the value "max" and v1 a very large number."""
    for directory in _list_cgroup_directories(root):
        values = [_read_text(directory / name) for name in _LIMIT_FILE_NAMES]
        # In v1, this also covers the ancestors that are outside a container's mount.
        statistics = _read_text(directory / "memory.stat")
        values += re.findall(r"^hierarchical_memory_limit (\d+)", statistics, re.MULTILINE)
        yield from (int(value) for value in values if value.isdigit())


def _list_cgroup_directories(root: Path) -> Iterator[Path]:
    """Of this process's memory cgroup, and of its ancestors up to the mount point."""
    paths_by_type = {}
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths_by_type["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        if len(fields) < _MIN_MOUNT_FIELDS:
            continue
        (mount_root, mount_point), (kind, _, flags) = fields[3:5], fields[-3:]
        if kind in paths_by_type and (kind == "cgroup2" or "memory" in flags.split(",")):
            directory = root / mount_point.lstrip("/")
            yield directory
            if paths_by_type[kind].is_relative_to(mount_root):
                for part in paths_by_type[kind].relative_to(mount_root).parts:
                    yield (directory := directory / part)


def _read_text(path: Path) -> str:
    """Empty if the file cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
