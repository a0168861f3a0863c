"""Checks and times jax_deform beside its peers on the default device, and writes the tables and a chart."""

import argparse
import os
from pathlib import Path

from tqdm import tqdm

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

from benchmarks import report
from benchmarks.cases import FAMILY, LAYERS, Case
from benchmarks.comparisons import COMPARISONS, Comparison
from benchmarks.jobs import JOBS
from benchmarks.large import LARGE, Large
from benchmarks.measure import measure
from benchmarks.neighbours import NEIGHBOURS
from benchmarks.swapped import SWAPPED


def main() -> None:
    cases: dict[str, Case | Comparison | Large] = {case.name: case for case in (*LAYERS, *FAMILY)}
    cases |= {comparison.name: comparison for comparison in (*SWAPPED, *NEIGHBOURS, *JOBS, *COMPARISONS)}
    cases |= {large.name: large for large in LARGE}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cases", nargs="+", type=str.lower, choices=cases, default=list(cases))
    parser.add_argument("--dtype", type=str.lower, choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    results, plans = {}, {}
    for case in (cases[name] for name in tqdm(args.cases)):
        if isinstance(case, Large):
            plans[case] = case.plan()
        else:
            results[case] = measure(case, args.dtype, args.rounds)
    for name, text in report.pages(results, plans, args.dtype, args.rounds).items():
        (args.output / name).write_text(text, encoding="utf-8")
        print(text)
    report.chart(results, args.output / "chart.png")


if __name__ == "__main__":
    main()
