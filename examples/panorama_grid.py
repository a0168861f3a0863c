"""Draws EquiConv's sampling points on a panorama's grid: windows widen towards the poles and wrap across the seam."""

import numpy as np
from matplotlib.figure import Figure

import jax_deform
import jax_deform.plot

HEIGHT, WIDTH = 96, 192
KERNEL_SIZE = 9
CENTRES = ((7, 60), (20, 140), (34, 24), (48, 96), (70, 190), (84, 110))


def window_points() -> np.ndarray:
    """(window, tap, 2): the (y, x) that `equi_conv` reads for the output pixels in `CENTRES`."""
    offset = jax_deform.equi_offsets((HEIGHT, WIDTH), KERNEL_SIZE)
    positions = np.asarray(jax_deform.sampling_positions(offset, KERNEL_SIZE, (HEIGHT, WIDTH)))
    points = np.stack([positions[row, column, 0] for row, column in CENTRES])
    points[..., 1] %= WIDTH
    return points


def main(picture: str = "panorama_grid.png") -> None:
    rows, columns = np.indices((HEIGHT, WIDTH)) // (HEIGHT // 12)
    chequers = np.repeat(0.85 + 0.1 * ((rows + columns) % 2)[..., None], 3, axis=-1)
    figure = Figure(figsize=(11, 6), layout="constrained")
    ax = jax_deform.plot.sampling_points(chequers, window_points(), figure.subplots())
    ax.set_title(f"{KERNEL_SIZE}×{KERNEL_SIZE} EquiConv windows, on squares of 15° of latitude and longitude")
    figure.savefig(picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
