"""The CPU and memory limits that a container, Slurm or systemd puts on this process, under cgroup v1 or v2.

A limit may be set on the process's own group or on any group above it, and the tightest one holds.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_quota(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    """In whole CPUs, or None. More threads would spend the quota on spinning while they wait for each other."""
    cpus = []
    for group in _groups("cpu", root, membership):
        words = _read(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():  # with no limit, it is "max" or -1
            cpus.append(max(1, int(words[0]) // int(words[1])))
    return min(cpus, default=None)


def memory_limit(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    """In bytes, or None. Where v1 sets no limit, it gives a number far above any machine's memory."""
    groups = _groups("memory", root, membership)
    limits = (_read(group / "memory.max", group / "memory.limit_in_bytes").strip() for group in groups)
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def free_memory(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    """The bytes that are left under the limit, or None. Cached files that are not in use count as free."""
    left = []
    for group in _groups("memory", root, membership):
        limit = _read(group / "memory.max", group / "memory.limit_in_bytes").strip()
        used = _read(group / "memory.current", group / "memory.usage_in_bytes").strip()
        counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        if limit.isdigit() and used.isdigit():
            left.append(int(limit) - int(used) + int(counts.get("total_inactive_file", counts.get("inactive_file", 0))))
    return min(left, default=None)


def _groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors. A container may see only the topmost."""
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 has one tree, and names no controller
            tree = root / controller if controllers else root
            group = Path(name.lstrip("/"))
            yield from (tree / each for each in (group, *group.parents))


def _read(*files: Path) -> str:
    """The joined text of the files that exist. Outside Linux, none does."""
    text = ""
    for file in files:
        with suppress(OSError):
            text += file.read_text(errors="surrogateescape")
    return text
