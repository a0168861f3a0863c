"""What forward+backward costs in the program that XLA compiles for an H200. Nothing runs, so no GPU is needed."""

import argparse
import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from benchmarks.cases import FAMILY, LAYERS, Case
from benchmarks.deviceless import Step, compile_for_gpu, steps
from jax_deform._backends.cuda import handlers

DTYPES = ("bfloat16", "float32")
_ATTRIBUTE = re.compile(r"(\w+) = dense<([^>]+)> : tensor<(\d+)xi64>")


class Figures(NamedTuple):
    path: str  # Of the gradient of x: "atomic" or "sorted".
    calls: int  # Of our handlers.
    launches: int
    bytes_moved: int  # Without our handlers' workspaces.
    bytes_copied: int  # Those moved by what is neither one of our kernels nor a matrix product.
    temporary_bytes: int


def training_step(case: Case, batch: int, dtype: str, reproducible: bool = False) -> jax.stages.Compiled:
    def passes(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        y, pullback = jax.vjp(partial(case, implementation="native", reproducible=reproducible), *inputs)
        return y, *pullback(cotangent)

    inputs = [ShapeDtypeStruct((len(a) or batch, *a.shape[1:]), jnp.dtype(dtype)) for a in case.inputs(0)]
    return compile_for_gpu(passes, jax.eval_shape(case, *inputs), *inputs)


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    return memory.temp_size_in_bytes


def figures(compiled: jax.stages.Compiled) -> Figures:
    """Of a program in which each handler runs on the whole batch."""
    program = list(steps(compiled))
    plans = [(step, _plan(step)) for step in program]
    backward = [plan for step, plan in plans if plan and handlers.BACKWARD in step.attributes]
    if len(backward) != 1 or any(step.opcode == "while" for step in program):
        raise ValueError("this program is cut into slabs, whose launches and bytes are not counted")
    return Figures(
        path=backward[0].path,
        calls=sum(plan is not None for _, plan in plans),
        launches=sum(plan.launches if plan else 1 for _, plan in plans),
        bytes_moved=sum(step.bytes - (step.results[-1].size if plan else 0) for step, plan in plans),
        bytes_copied=sum(step.bytes for step, plan in plans if not plan and not _is_product(step)),
        temporary_bytes=temporary_bytes(compiled),
    )


def _plan(step: Step) -> handlers.Plan | None:
    """What our handler does with the step, if it is a call of one."""
    for target in (handlers.FORWARD, handlers.BACKWARD):
        if f'custom_call_target="{target}"' in step.attributes:
            found = _ATTRIBUTE.findall(step.attributes)
            lists = {name: np.broadcast_to(json.loads(values), int(count)) for name, values, count in found}
            attributes = {**lists, "reproducible": "reproducible = true" in step.attributes}
            return handlers.plan(target, attributes, step.operands, step.results)
    return None


def _is_product(step: Step) -> bool:
    return bool(re.search('calls=%gemm_fusion|custom_call_target="__cublas', step.attributes))


def _row(case: Case, dtypes: Sequence[str], reproducible: bool) -> list[str]:
    def cells(dtype: str) -> list[str]:
        one = figures(training_step(case, case.gpu_batch, dtype, reproducible))
        tenfold = temporary_bytes(training_step(case, 10 * case.gpu_batch, dtype, reproducible))
        moved, temporary, tenfold_mb = (f"{n / 1e6:,.0f}" for n in (one.bytes_moved, one.temporary_bytes, tenfold))
        return [one.path, str(one.launches), moved, f"{one.bytes_copied / one.bytes_moved:.0%}", temporary, tenfold_mb]

    return [case.name, str(case.gpu_batch), *map(" / ".join, zip(*map(cells, dtypes), strict=True))]


def main() -> None:
    cases = {case.name: case for case in (*LAYERS, *FAMILY)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("--cases", nargs="+", type=str.lower, choices=cases, default=[case.name for case in LAYERS])
    parser.add_argument("--dtypes", nargs="+", type=str.lower, choices=(*DTYPES, "float16"), default=DTYPES)
    parser.add_argument("--reproducible", action="store_true")
    args = parser.parse_args()

    header = ["", "Batch", "Gradient of `x`", "Launches", "MB moved", "By XLA's copies", "Temporary MB", "At 10× batch"]
    print(f"Forward+backward, {' / '.join(args.dtypes)}. Compiled for an H200 by jax {jax.__version__}; not timed.\n")
    print(f"| {' | '.join(header)} |\n| --- |{' ---: |' * (len(header) - 1)}")
    for name in args.cases:
        print(f"| {' | '.join(_row(cases[name], args.dtypes, args.reproducible))} |", flush=True)


if __name__ == "__main__":
    main()
