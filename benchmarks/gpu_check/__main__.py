"""Runs the chosen stages and writes their summary and archive. scripts/gpu-check.sh installs the wheel first."""

import argparse
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check.runner import Result, Runner
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.stages import CHOICES, FIRST_CONTACT, STAGES
from benchmarks.gpu_check.summary import summary


def _require_tools(stages: list[str]) -> None:
    """Said first, because the stages that need tools come late."""
    for name in stages:
        if (tool := STAGES[name].tool) and not shutil.which(tool):
            sys.exit(f"gpu-check: the stage {name} needs the CUDA toolkit's {tool} on PATH; the others can run alone")


def _cards() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv"]
    return subprocess.run(query, capture_output=True, text=True).stdout


def _why_no_gpu(self_check: str) -> str:
    """From what `python -m jax_deform` printed. In either case the tests would pass without the CUDA kernels."""
    if "CUDA kernels: not loaded" in self_check:
        return "the CUDA kernels did not load"
    kinds = re.findall(r"^  \S+ \((.+)\): ok$", self_check, re.MULTILINE)
    return "JAX sees no GPU" if set(kinds) == {"cpu"} else ""


def check(choice: str, runner: Runner, output: Path) -> int:
    """Returns the exit status. The summary and the archive are written after every stage, in case of a kill."""
    title = f"{'Rehearsal, with no GPU, of ' if runner.settings.rehearsal else ''}gpu-check {choice}"
    stem = output / f"gpu-check-{choice}"

    def publish(results: list[Result]) -> str:
        text = summary(title, machine, results)
        for path in (runner.folder / "summary.md", stem.with_suffix(".md")):
            path.write_text(text, encoding="utf-8")
        shutil.make_archive(str(stem), "gztar", runner.folder.parent, runner.folder.name)
        return text

    print(f"== self-check; the logs grow in {runner.folder}", flush=True)
    first, printed = runner.self_check()
    results, machine, stages = [first], _cards() + printed, CHOICES[choice]
    if not runner.settings.rehearsal and not first.problem and (reason := _why_no_gpu(printed)):
        first.problem, stages = reason, []
    for number, name in enumerate(stages):
        publish(results + [Result(later, problem="did not end") for later in stages[number:]])
        if runner.interrupted.is_set():
            results.append(Result(name, problem="not started"))
            continue
        print(f"== {name}", flush=True)
        results.append(runner.stage(name, STAGES[name]))
    print(f"\n{publish(results)}\nThis summary is {stem}.md, and all the output is in {stem}.tar.gz")
    return int(any(result.problem for result in results))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check.sh", description=__doc__)
    parser.add_argument("choice", choices=[*CHOICES, "list"])
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check/results"), metavar="FOLDER")
    args = parser.parse_args()
    if args.choice == "list":
        print(*CHOICES, sep="\n")
        return 0

    settings = Settings.from_environment()
    if not settings.rehearsal:
        _require_tools(CHOICES[args.choice])
    runner = Runner(Path(f"gpu-check-{args.choice}").resolve(), settings)
    if args.choice == FIRST_CONTACT:  # Otherwise each stage has the whole limit to itself.
        runner.deadline = time.monotonic() + settings.time_limit
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.interrupted.set())
    runner.folder.mkdir()
    args.output.mkdir(parents=True, exist_ok=True)
    return check(args.choice, runner, args.output)


if __name__ == "__main__":
    sys.exit(main())
