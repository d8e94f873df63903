"""Linux control-group limits, v1 and v2. A container sees the host's cores and RAM but may use only these."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# The files that hold a group's limit and its use, and the key in memory.stat of its reclaimable cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cpu_quotas(root: Path) -> Iterator[float]:
    """The cores' worth of time that this process's group, and each group above it, may use."""
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no quota is "max" or -1
            yield int(words[0]) / int(words[1])


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The total and available bytes of this process's group and each above it. Under v1, no limit is a huge one."""
    for group in _groups(root, "memory"):
        for limit_file, use_file, cache_key in _MEMORY_FILES:
            limit = _number(group / limit_file)
            if limit is None:
                continue
            stat = _words(group / "memory.stat")
            cache = int(stat[stat.index(cache_key) + 1]) if cache_key in stat else 0
            used = max(0, (_number(group / use_file) or 0) - cache)
            yield limit, max(0, limit - used)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Folders from this process's group up to the mount point, in both versions: hybrid hosts mount the two."""
    memberships = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines()]
    for wanted, mounted_group, mount_point in _mounts(root, controller):
        for _, controllers, path in memberships:
            if wanted not in controllers.split(","):
                continue
            group = PurePosixPath(path)
            # A container is often told its group's name on the host, and has just that group mounted.
            inside = group.is_relative_to(mounted_group) and ".." not in group.parts
            below = group.relative_to(mounted_group) if inside else PurePosixPath()
            yield from (mount_point / folder for folder in (below, *below.parents))


def _mounts(root: Path, controller: str) -> Iterator[tuple[str, str, Path]]:
    """For each hierarchy: its name in /proc/self/cgroup (empty for v2), the group mounted, and where."""
    for line in _text(root / "proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            yield "" if kind == "cgroup2" else controller, fields[3], root / fields[4].lstrip("/")


def _number(file: Path) -> int | None:
    text = _text(file).strip()
    return int(text) if text.isdigit() else None


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:  # another OS, or a controller that is off for this group
        return ""
