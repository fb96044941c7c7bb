"""Applies Lambda's memory and file descriptor limits to a function's process."""

import uuid
from pathlib import Path

from .scope import Command, Scope

FILE_DESCRIPTOR_LIMIT = 1024


def create_memory_cgroup(scope: Scope, limit_mb: int) -> Path | None:
    """Creates a child of this process's memory cgroup, so the parent's limits still apply. `scope` removes it.

    Returns None without a writable cgroup v1 memory controller. Cgroup v2 does not let a cgroup that has processes
    delegate the controller to its children.
    """
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = next((path for _, controllers, path in entries if controllers == "memory"), None)
    if parent is None:
        return None
    cgroup = Path(f"/sys/fs/cgroup/memory{parent}") / f"jobspine-bench-{uuid.uuid4().hex}"
    try:
        cgroup.mkdir()
    except OSError:
        return None
    scope.add_cleanup(cgroup.rmdir)
    (cgroup / "memory.limit_in_bytes").write_text(str(limit_mb * 2**20))
    # Lambda has no swap.
    (cgroup / "memory.swappiness").write_text("0")
    return cgroup


def wrap_command(command: Command, cgroup: Path | None) -> Command:
    """The limits are set before `exec`, so they cover the function's startup, and its pid is that of the shell."""
    join_cgroup = 'echo $$ > "$0/cgroup.procs" && ' if cgroup else ""
    return ["/bin/sh", "-c", f'{join_cgroup}ulimit -n {FILE_DESCRIPTOR_LIMIT} && exec "$@"', cgroup or "sh", *command]
