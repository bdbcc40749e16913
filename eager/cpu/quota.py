"""A container's CPU quota. Threads beyond it would spend it on spinning while they wait for each other."""

from pathlib import Path


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The whole CPUs' worth of time that this process's control groups allow, or None if they set no limit."""
    limits = []
    for line in _words(membership):
        controllers, _, group = line.partition(":")[2].partition(":")
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            if not controllers:
                limits.append(_words(root / folder / "cpu.max"))
            elif "cpu" in controllers.split(","):
                old = root / "cpu" / folder
                limits.append(_words(old / "cpu.cfs_quota_us") + _words(old / "cpu.cfs_period_us"))
    cpus = [int(words[0]) // int(words[1]) for words in limits if len(words) == 2 and words[0].isdigit()]
    return max(1, min(cpus)) if cpus else None


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
