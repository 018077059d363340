"""How many ranks this host can give a core and some memory."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

RANK_BYTES = 1 << 30  # Paddle itself takes about 400 MB


def ranks_for_host(root: Path = Path("/")) -> tuple[int, str]:
    """With what limits them."""
    limits = [(_physical_cores(root), "one for each physical core that may be used")]
    limits += ((math.floor(each), "by the cgroup's quota of CPU time") for each in _quotas(root))
    limits += ((each // RANK_BYTES, "at 1 GiB of free memory each") for each in _free_bytes(root))
    count, reason = min(limits, key=lambda each: each[0])
    return max(count, 1), reason


def _physical_cores(root: Path) -> int:
    def core_of(cpu: int) -> str:
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        return siblings.read_text() if siblings.exists() else str(cpu)

    return len(set(map(core_of, os.sched_getaffinity(0))))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's, and those above it, whose limits hold too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                mount = root / "sys/fs/cgroup" / (controllers and controller)
                yield from (mount / each for each in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Empty if one is missing, or says that there is no limit."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for file in files for word in file.read_text().split()]
        return numbers if min(numbers) >= 0 else []
    return []


def _quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        old = group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        if both := _numbers(group / "cpu.max") or _numbers(*old):
            yield both[0] / both[1]


def _free_bytes(root: Path) -> Iterator[int]:
    with suppress(OSError):
        for kibibytes in re.findall(r"MemAvailable: *(\d+)", (root / "proc/meminfo").read_text()):
            yield int(kibibytes) << 10
    for group in _cgroups(root, "memory"):
        for limit in _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            used = []  # without the cache of files, which gives way
            with suppress(OSError):
                stat = (group / "memory.stat").read_text()
                used = re.findall(r"^(?:anon|total_rss) (\d+)", stat, re.MULTILINE)
            yield limit - sum(map(int, used))
