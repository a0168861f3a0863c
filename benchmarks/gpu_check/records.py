"""Keeps each case's result in a JSON file of its own, so that a crash or a time-out loses only the running case."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

Record = dict[str, Any]  # Has "name" and "outcome", and "message" if the case failed.
PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "failed", "skipped", "unfinished"


def significant(value: Any) -> Any:
    """`value`, with three significant digits in every float that it holds. JSON has no NaN, so that becomes text."""
    if isinstance(value, dict):
        return {key: significant(item) for key, item in value.items()}
    if isinstance(value, list):
        return [significant(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.3g}") if math.isfinite(value) else str(value)
    return value


class Records:
    """Those of one stage. Several processes may share them."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder

    def _path(self, name: str) -> Path:
        # A test's name may be too long for a file's, or hold any character.
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"

    def claim(self, name: str) -> bool:
        """Records the case as unfinished, unless some process has taken it already."""
        try:
            self._path(name).with_suffix(".claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        self.write(name, UNFINISHED)
        return True

    def write(self, name: str, outcome: str, **details: Any) -> None:
        draft = self._path(name).with_suffix(".draft")
        draft.write_text(json.dumps({"name": name, "outcome": outcome, **significant(details)}))
        draft.replace(self._path(name))

    def read(self) -> list[Record]:
        """In the order of writing. The first failure is often the cause of the others."""
        written = [(path.stat().st_mtime_ns, json.loads(path.read_text())) for path in self.folder.glob("*.json")]
        return [record for _, record in sorted(written, key=lambda pair: (pair[0], pair[1]["name"]))]

    def plan(self, count: int) -> None:
        """Notes how many cases the stage has, including those that time may not allow."""
        (self.folder / f"{count}.planned").touch()

    def planned(self) -> int:
        return max((int(path.stem) for path in self.folder.glob("*.planned")), default=0)
