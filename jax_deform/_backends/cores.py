"""How many cores the process may use, counted as XLA counts them for its pool of CPU threads."""

import functools
import os
import re


@functools.cache
def usable_cores() -> int:
    """`PJRT_NPROC`, or else `NPROC`, or else the cores that the process is pinned to.

    XLA counts once, when its backend starts, so a program may still choose its cores after its imports. The first call
    of this function comes while lowering, which is after that start.
    """
    for variable in ("PJRT_NPROC", "NPROC"):
        value = os.environ.get(variable, "").strip()
        if re.fullmatch(r"[+-]?[0-9]{1,9}", value):  # XLA ignores what it cannot read as a 32-bit integer.
            return max(int(value), 1)
    if hasattr(os, "sched_getaffinity"):  # macOS cannot pin a process.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
