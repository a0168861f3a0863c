"""What each stage runs."""

import dataclasses
import sys
from pathlib import Path
from typing import ClassVar

from benchmarks.gpu_check.settings import Settings

_USUAL = "not oracle and not network and not training and not huge and not gpu_compiler"

# Tests of the CPU kernels, of the tools, or of what happens before a program runs. The card would only wait for them.
WITHOUT_THE_CARD = (
    "tests/cpu",
    "tests/cuda/test_cuda_lowering.py",
    "tests/cuda/test_twin.py",
    "tests/examples/test_data_parallel.py",
    "tests/layers/test_layer_errors.py",
    "tests/ops/test_arguments.py",
    "tests/test_imports.py",
    "tests/test_plot.py",
    "tests/test_public_surface.py",
    "tests/test_structure.py",
    "tests/tooling",
)
_OTHER_CARDS = "tests/cuda/test_cuda_cards.py"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    autotune: bool = False  # Autotuning is most of XLA's compile time, and matters only to speed.
    alone: bool = False  # Whether one process has the card to itself.
    tool: str | None = None  # A program of the CUDA toolkit that must be on PATH.
    share: float = 1.0  # The most of the time limit that the stage may take.
    may_run_out: bool = False  # Whether the stage passes although time ended it.
    rehearsable: bool = True
    resumes: ClassVar[bool] = False  # Whether a new process takes up the cases that a failed one left.

    def command(self, records: Path, settings: Settings) -> list[str]:
        raise NotImplementedError

    def copies(self, settings: Settings) -> int:
        """How many processes run the command at once."""
        return 1

    def environment(self) -> dict[str, str]:
        return {}


@dataclasses.dataclass(frozen=True)
class Work(Stage):
    """The cases of a module in this folder. See worker.py."""

    module: str
    arguments: str = ""
    resumes: ClassVar[bool] = True

    def command(self, records: Path, settings: Settings) -> list[str]:
        return [sys.executable, "-m", f"{__package__}.worker", str(records), self.module, *self.arguments.split()]

    def copies(self, settings: Settings) -> int:
        return 1 if self.alone else max(settings.workers, 1)


@dataclasses.dataclass(frozen=True)
class Tests(Stage):
    paths: str
    markers: str = _USUAL
    ignored: str = _OTHER_CARDS
    sanitizer: str | None = None

    def command(self, records: Path, settings: Settings) -> list[str]:
        command = [sys.executable, "-m", "pytest", "-q", "-ra", *self.paths.split()]
        command += ["-m", self.markers, "-k", settings.tests, "-n", str(0 if self.alone else settings.workers)]
        command += [f"--ignore={path}" for path in (*WITHOUT_THE_CARD, *self.ignored.split())]
        command += ["-p", f"{__package__}.pytest_records", f"--records={records}"]
        if settings.rehearsal:
            return [*command, "-p", "twin.plugin"]
        if self.sanitizer:
            options = "--target-processes all --kernel-name kns=jax_deform --report-api-errors no --error-exitcode 1"
            return ["compute-sanitizer", "--tool", self.sanitizer, *options.split(), *command]
        return command

    def environment(self) -> dict[str, str]:
        # XLA's usual allocator carves all buffers from one block, within which no access is out of bounds.
        return {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"} if self.sanitizer else {}


def _benchmark(cases: str) -> Work:
    return Work(f"{__package__}.benchmark", cases, autotune=True, alone=True)


def _sanitized(sanitizer: str, paths: str) -> Tests:
    return Tests(paths, f"subset and {_USUAL}", sanitizer=sanitizer, tool="compute-sanitizer")


STAGES: dict[str, Stage] = {
    "against-cpu": Work(f"{__package__}.against_cpu", share=0.25),
    "times": Work(f"{__package__}.times", autotune=True, alone=True),
    "first-tests": Tests("tests/cuda tests/ops tests/transforms", f"(gpu or subset) and {_USUAL}", may_run_out=True),
    "kernels": Tests("tests/cuda", autotune=True),
    "cards": Tests(_OTHER_CARDS, ignored="", tool="nvcc", rehearsable=False),  # The twin has no machine code.
    "subset": Tests("tests/ops", f"subset and {_USUAL}"),
    "operators": Tests("tests/ops", f"not subset and {_USUAL}"),
    "transforms": Tests("tests/transforms"),
    "rest": Tests("tests", ignored="tests/cuda tests/ops tests/transforms tests/test_docs.py"),
    "docs": Tests("tests/test_docs.py"),
    "huge": Tests("tests/ops", "huge", alone=True),
    "memcheck": _sanitized("memcheck", "tests/ops tests/cuda"),
    "racecheck": _sanitized("racecheck", "tests/cuda"),
    "bench-resnet": _benchmark("resnet-c5 resnet-c4 resnet-c3 resnext-c4"),
    "bench-others": _benchmark("edvr centernet basicvsr++ birefnet-7x7"),
    "bench-family": _benchmark("aggregation attention depthwise 3-d equiconv"),
    "bench-hard": _benchmark("hessian warp-2d-3 warp-2d-64 cubic-2d-3 dcnv3 psroi-21 adaptive"),
}

FIRST_CONTACT = "first-contact"
# What a user may choose. Every choice starts with the self-check.
CHOICES: dict[str, list[str]] = {
    FIRST_CONTACT: ["against-cpu", "times", "first-tests"],
    "all": [name for name in STAGES if name != "first-tests"],  # The long stages have all of its tests.
    "self-check": [],
    **{name: [name] for name in STAGES},
}
