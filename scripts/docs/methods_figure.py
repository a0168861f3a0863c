"""Draws docs/methods.png, and prints the table beside it: python scripts/docs/methods_figure.py"""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jax_deform

METHODS = ("nearest", "linear", "cubic", "catmull_rom", "bspline3", "spline3")
PIXELS = np.arange(256, dtype=np.float32)[:, None]
START, STEPS, STEP = 100, 400, 0.1
BLOB = np.exp(-(((PIXELS - START) / 6) ** 2))
ROW = np.float32([[0], [0], [1], [0], [0], [0.25], [0.5], [0.75], [1], [1]])  # A spike, and then a ramp.


def advected(method: str) -> jax.Array:
    def step(_: int, x: jax.Array) -> jax.Array:
        return jax_deform.warp(x, [[-STEP]], method=method, boundary="wrap")

    return jax.lax.fori_loop(0, STEPS, step, jnp.asarray(BLOB))


def main() -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    tops, bottoms = figure.subplots(2, len(METHODS), sharex="row", sharey="row")
    between = np.linspace(0, len(ROW) - 1, 400)[:, None]
    print("| Method | Pixels travelled | Height left |\n|---|---:|---:|")
    for method, top, bottom in zip(METHODS, tops, bottoms, strict=True):
        top.plot(between, jax_deform.resample(ROW, between, method=method, boundary="edge"))
        top.plot(ROW, "k.")
        top.set_title(f'"{method}"')
        blob = advected(method)
        bottom.fill_between(PIXELS[:, 0], np.roll(BLOB[:, 0], round(STEPS * STEP)), color="0.85")
        bottom.plot(blob)
        bottom.set_xlim(85, 185)
        print(f"| {method} | {(blob * PIXELS).sum() / blob.sum() - START:.1f} | {blob.max():.0%} |")
    tops[0].set_ylabel("Between pixels")
    bottoms[0].set_ylabel(f"A blob after\n{STEPS} steps of {STEP}")
    figure.savefig("docs/methods.png", dpi=100)


if __name__ == "__main__":
    main()
