"""Runs stages in processes of their own, ends them at a deadline, and judges what they recorded."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from benchmarks.gpu_check.records import FAILED, PASSED, UNFINISHED, Record, Records
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.stages import Stage

NO_CUDA_GRAPHS = "--xla_gpu_enable_command_buffer="
_SELF_CHECK_SHARE = 0.25  # Of the time limit, for each try.


@dataclasses.dataclass
class Result:
    """Of a stage."""

    name: str
    seconds: float = 0.0
    problem: str = ""  # Why the stage failed, if it did.
    remark: str = ""
    end_of_log: str = ""
    planned: int = 0
    records: list[Record] = dataclasses.field(default_factory=list)

    def with_outcome(self, *outcomes: str) -> list[Record]:
        return [record for record in self.records if record["outcome"] in outcomes]


@dataclasses.dataclass
class Runner:
    folder: Path  # For each stage's log and JSON file.
    settings: Settings
    deadline: float = float("inf")  # For all stages together, by `time.monotonic`.
    xla_flags: str = os.environ.get("XLA_FLAGS", "")
    interrupted: threading.Event = dataclasses.field(default_factory=threading.Event)
    self_check_command: tuple[str, ...] = (sys.executable, "-m", "jax_deform")

    def self_check(self) -> tuple[Result, str]:
        """Also returns what the check printed. If it passes only without CUDA graphs, later stages go without them."""
        start, result = time.monotonic(), Result("self-check")
        status, printed = self._try_self_check(self.xla_flags)
        if status is None:
            result.problem = "did not end"
        elif status != 0:
            result.problem = f"ended with status {status}"
            without_graphs = f"{self.xla_flags} {NO_CUDA_GRAPHS}"
            if self._try_self_check(without_graphs)[0] == 0:
                result.problem = f"passed only with `XLA_FLAGS={NO_CUDA_GRAPHS}`, which the later stages keep"
                self.xla_flags = without_graphs
        result.seconds, result.end_of_log = time.monotonic() - start, self._end_of_log(result.name)
        return result, printed

    def _try_self_check(self, xla_flags: str) -> tuple[int | None, str]:
        """The exit status, if the check ended in time, and what the check printed."""
        with tempfile.TemporaryFile("w+") as output, open(self.folder / "self-check.log", "a") as log:
            statuses, _ = self._supervise(
                lambda: _start(list(self.self_check_command), {"XLA_FLAGS": xla_flags}, output, log), _SELF_CHECK_SHARE
            )
            output.seek(0)
            printed = output.read()
            log.write(printed)
        return (statuses[0] if statuses else None), printed

    def stage(self, name: str, stage: Stage) -> Result:
        if self.settings.rehearsal and not stage.rehearsable:
            return Result(name, remark="cannot be rehearsed")
        start, records = time.monotonic(), Records(self.folder / name)
        flags = self.xla_flags if stage.autotune else f"{self.xla_flags} --xla_gpu_autotune_level=0"
        command, environment = stage.command(records.folder, self.settings), stage.environment() | {"XLA_FLAGS": flags}
        with open(self.folder / f"{name}.log", "w") as log:
            statuses, finished = self._supervise(
                lambda: _start(command, environment, log, log),
                stage.share,
                stage.copies(self.settings),
                lambda failures: stage.resumes and max(failures, len(records.read())) < records.planned(),
            )
        result = Result(name, time.monotonic() - start, planned=records.planned(), records=records.read())
        result.end_of_log = self._end_of_log(name)
        if not finished:
            result.remark = "was interrupted" if self.interrupted.is_set() else "ran out of time"
        result.problem = _problem(result, statuses, finished, stage.may_run_out and not self.interrupted.is_set())
        (self.folder / f"{name}.json").write_text(json.dumps(result.records, indent=1))
        shutil.rmtree(records.folder)
        return result

    def _end_of_log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[-1]

    def _supervise(
        self,
        start: Callable[[], subprocess.Popen],
        share: float,
        copies: int = 1,
        has_work_left: Callable[[int], bool] = lambda failures: False,
    ) -> tuple[list[int], bool]:
        """Returns the statuses of the processes that ended by themselves, and whether all did.

        A process that fails is replaced if `has_work_left`, which is given the number of processes that failed before.
        """
        deadline = min(self.deadline, time.monotonic() + share * self.settings.time_limit)
        statuses: list[int] = []
        running = [start() for _ in range(copies)]
        try:
            while running and time.monotonic() < deadline and not self.interrupted.wait(0.05):
                for process in [process for process in running if process.poll() is not None]:
                    running.remove(process)
                    _kill(process)
                    if process.returncode and has_work_left(sum(map(bool, statuses))):
                        running.append(start())
                    statuses.append(process.returncode)
        finally:
            for process in running:
                _kill(process)
        return statuses, not running


def _start(command: list[str], variables: dict[str, str], stdout: IO[str], stderr: IO[str]) -> subprocess.Popen:
    # Without preallocation, several processes can share the card, and so can PyTorch.
    fixed = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    environment = os.environ | fixed | variables
    return subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr, start_new_session=True)


def _kill(process: subprocess.Popen) -> None:
    """With its children, such as pytest's workers, which would otherwise keep using the card."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _problem(result: Result, statuses: list[int], finished: bool, may_run_out: bool) -> str:
    if result.with_outcome(FAILED):
        return "failed"
    if crashed := [status for status in statuses if status]:
        return f"a process ended with status {crashed[0]}"
    if (not finished and not may_run_out) or (finished and result.with_outcome(UNFINISHED)):
        return "incomplete"
    # pytest also succeeds when it has skipped every test.
    return "" if result.with_outcome(PASSED) else "nothing ran"
