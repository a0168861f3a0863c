"""Pictures of where a 2-D deformable layer looks, drawn with matplotlib."""

# ruff: noqa: E402 (matplotlib is looked for first)
from jax_deform._layers.extras import require_framework as _require_framework

_require_framework("matplotlib", extra="plot")

import math
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes

from jax_deform._core.arrays import real_array

__all__ = ["offset_field", "sampling_points"]

_WINDOW_COLOURS = np.array(["tab:red", "tab:cyan", "tab:orange", "tab:green", "tab:pink", "tab:blue", "tab:olive"])
_MOST_ARROWS = 32  # Along one axis.


def sampling_points(image: ArrayLike, positions: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draws sampling points over an image, in one colour for each window.

    The view grows by up to half the image on each side to show points outside it. Non-finite points are left out.

    Args:
        image: One image, `(H, W)` or `(H, W, C)` with 1, 3 or 4 channels. Floats outside [0, 1], and integers outside
            [0, 255], are rescaled to fit.
        positions: `(*windows, K, 2)` as (y, x) in pixels of `image`: for instance, `sampling_positions(...)[b, i, j]`
            for one output pixel, or `[b, ::8, ::8]` for a grid of them.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> from jax_deform import plot
        >>> positions = [[(1, 1), (2.5, 1.5), (2, 3)], [(5, 5), (6, 4.5), (7, 7)]]  # Two windows of three taps.
        >>> ax = plot.sampling_points(np.eye(8), positions)
        >>> ax.figure.savefig("points.png")
    """
    picture = _picture(image)
    points = _floats("positions", positions)
    if points.ndim < 2 or points.shape[-1] != 2:
        raise ValueError(f"positions must have shape (*windows, K, 2), as (y, x) in a 2-D image, got {points.shape}")
    windows = np.repeat(np.arange(math.prod(points.shape[:-2])), points.shape[-2])
    points = points.reshape(-1, 2)
    finite = np.isfinite(points).all(-1)
    points, colours = points[finite], _WINDOW_COLOURS[windows[finite] % len(_WINDOW_COLOURS)]

    ax = _axes(ax)
    ax.imshow(picture, cmap="gray")
    ax.scatter(points[:, 1], points[:, 0], s=np.clip(2000 / max(len(points), 1), 3, 24), c=colours.tolist(), lw=0)
    size = np.array(picture.shape[:2])
    reach = np.vstack([np.clip(points, -size / 2, 1.5 * size - 1), (0, 0), size - 1])
    _show(ax, reach.min(0), reach.max(0))
    return ax


def offset_field(offset: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draws an arrow from each output pixel along the mean of its offsets, to scale, with y pointing down.

    An arrow's colour is the mean length of those offsets, so a window that spreads without moving still shows. A
    large field is thinned to at most 32 arrows along each axis. Divide the offsets of a strided layer by its strides.

    Args:
        offset: One image's offsets as (dy, dx): `(Ho, Wo, G, K, 2)`, or `(Ho, Wo, 2)` for a single tap.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> from jax_deform import plot
        >>> offset = np.random.default_rng(0).normal(size=(8, 8, 1, 9, 2))
        >>> ax = plot.offset_field(offset)
        >>> ax.figure.savefig("field.png")
    """
    field = _floats("offset", offset)
    if field.ndim not in (3, 5) or field.shape[-1] != 2 or field.size == 0:
        raise ValueError(
            f"offset must have shape (Ho, Wo, G, K, 2) or (Ho, Wo, 2), with no axis empty, got {field.shape}. Pick one"
            " image of a batch, as in offset[0]"
        )
    height, width = field.shape[:2]
    step = math.ceil(max(height, width) / _MOST_ARROWS)
    taps = np.where(np.isfinite(field), field, np.nan).reshape(height, width, -1, 2)[::step, ::step]
    rows, columns = np.mgrid[:height:step, :width:step]
    dy, dx = np.moveaxis(taps.mean(2), -1, 0)
    lengths = np.linalg.norm(taps, axis=-1).mean(2)

    ax = _axes(ax)
    ax.quiver(columns, rows, dx, dy, lengths, angles="xy", scale_units="xy", scale=1, cmap="winter").set_clim(vmin=0)
    _show(ax, np.zeros(2), np.array([height, width]) - 1)
    return ax


def _floats(name: str, value: Any) -> np.ndarray:
    return np.asarray(real_array(name, value)).astype(np.float64)


def _picture(image: Any) -> np.ndarray:
    """(H, W), or (H, W, 3 or 4) in [0, 1], which is what `imshow` draws without clipping."""
    array = real_array("image", image)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.size == 0:
        raise ValueError(
            f"image must have shape (H, W) or (H, W, C) with C = 1, 3 or 4, got {array.shape}. Pick one image of a"
            " batch, and one channel of a feature map"
        )
    picture = _floats("image", array)
    if array.shape[2:] in ((), (1,)):
        return picture.reshape(array.shape[:2])
    if array.dtype.kind in "iu":
        picture /= 255
    picture = np.nan_to_num(picture, posinf=1, neginf=0)
    colour = picture[..., :3]
    if colour.min() < 0 or colour.max() > 1:
        colour[...] = (colour - colour.min()) / (np.ptp(colour) or 1)
    return picture.clip(0, 1)


def _axes(ax: Any) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # Only here: callers who bring their own axes may be avoiding its global state.

        return pyplot.subplots()[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes or None, got {type(ax).__name__}")
    return ax


def _show(ax: Axes, first: np.ndarray, last: np.ndarray) -> None:
    """Frames the pixels from `first` to `last`, both (y, x), as `imshow` would."""
    ax.set(xlim=(first[1] - 0.5, last[1] + 0.5), ylim=(last[0] + 0.5, first[0] - 0.5), aspect="equal")


def __dir__() -> list[str]:
    return __all__
