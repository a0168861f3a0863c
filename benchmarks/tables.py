"""What every page of results has: tables, and the name of the hardware."""

import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

from jax_deform._backends import cpu
from jax_deform._backends.cores import usable_cores


def hardware() -> str:
    if jax.default_backend() == "gpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.MULTILINE))
    name = "{model name} (family {cpu family}, model {model})".format(**fields) if fields else platform.machine()
    return f"{usable_cores()} cores of {name}, with the {cpu.extension.instruction_set} kernels"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows))
