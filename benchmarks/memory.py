"""Memory as Linux reports it, in bytes."""

from pathlib import Path


def resident(process: int | str = "self") -> int:
    return _field(f"/proc/{process}/status", "VmRSS")


def peak(process: int | str = "self") -> int:
    """The most that the process has had resident."""
    return _field(f"/proc/{process}/status", "VmHWM")


def available() -> int:
    return _field("/proc/meminfo", "MemAvailable")


def _field(path: str, name: str) -> int:
    line = next(line for line in Path(path).read_text().splitlines() if line.startswith(name))
    kilobytes = int(line.split()[1])
    return kilobytes * 1024
