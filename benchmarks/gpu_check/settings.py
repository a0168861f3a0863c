"""The environment variables of the check. docs/maintainers/gpu-check.md describes them."""

import dataclasses
import math
import os
from typing import Self


def _whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise SystemExit(f"gpu-check: {variable} must be a whole number, got {text!r}")
    return int(text)


@dataclasses.dataclass(frozen=True)
class Settings:
    time_limit: int = 450  # In seconds. With the installation, under 8 minutes.
    workers: int = min(math.ceil((os.cpu_count() or 1) * 3 / 4), 12)  # Each holds some of the card's memory.
    tests: str = ""
    cases: tuple[str, ...] = ()
    dtype: str = "float32"
    rehearsal: bool = False

    @classmethod
    def from_environment(cls) -> Self:
        dtype = (os.environ.get("DTYPE") or cls.dtype).lower()
        if dtype not in ("float32", "bfloat16"):
            raise SystemExit(f"gpu-check: DTYPE must be float32 or bfloat16, got {dtype!r}")
        return cls(
            time_limit=_whole_number("TIME_LIMIT", cls.time_limit),
            workers=_whole_number("WORKERS", cls.workers),
            tests=os.environ.get("TESTS", ""),
            cases=tuple(os.environ.get("CASES", "").split()),
            dtype=dtype,
            rehearsal=os.environ.get("REHEARSE") == "1",
        )

    def wants(self, case: str) -> bool:
        return not self.cases or any(word in case for word in self.cases)
