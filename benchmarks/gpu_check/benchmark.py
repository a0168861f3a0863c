"""The cases of `python -m benchmarks`, with all their contenders."""

import dataclasses
from functools import partial

from benchmarks.cases import FAMILY, LAYERS, Case
from benchmarks.comparisons import COMPARISONS, Comparison
from benchmarks.gpu_check.records import Record
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.worker import Cases
from benchmarks.measure import measure

ROUNDS = 5


def _measure(case: Case | Comparison, settings: Settings, details: Record) -> None:
    measured = measure(case, settings.dtype, 1 if settings.rehearsal else ROUNDS)
    details["times"] = {name: dataclasses.asdict(figures) for name, figures in measured.items()}


def cases(settings: Settings, *names: str) -> Cases:
    """A rehearsal times only the first, on the CPU kernels."""
    known: dict[str, Case | Comparison] = {case.name: case for case in (*LAYERS, *FAMILY)}
    known |= {comparison.name: comparison for comparison in COMPARISONS}
    return {
        name if isinstance(known[name], Comparison) else f"{settings.dtype} {name}": partial(
            _measure, known[name], settings
        )
        for name in (names[:1] if settings.rehearsal else names)
    }
