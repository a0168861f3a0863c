"""Calls that differ from a common one in a single thing: the batch, a group's width, the boundary or the filter."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

import jax_deform
from benchmarks.cases import Conv, noise
from benchmarks.comparisons import Comparison, Pair, alone
from benchmarks.contender import Contender

_FRAME = 1080, 1920
_OPENCV_BORDERS = {"zeros": "BORDER_CONSTANT", "reflect": "BORDER_REFLECT_101", "wrap": "BORDER_WRAP"}


def _conv(batch: int = 2, shape: tuple[int, ...] = (64, 64), width: int = 8, **options: Any) -> Contender:
    """A 3×3 convolution with 8 offset groups of `width` channels, and 64 outputs."""
    case = Conv("", 0, 0, shape, 8 * width, 64, offset_groups=8)
    return alone(partial(case, **options), *case.inputs(batch))


def _convs(subject: dict[str, Any], mark: dict[str, Any]) -> Pair:
    return _conv(**subject), _conv(**mark)


def _volume() -> Pair:
    """The first contender's "forward" call runs both passes."""
    case = Conv("", 0, 0, (48, 48, 48), 16, 16)
    both = alone(case, *case.inputs(1))
    return dataclasses.replace(both, forward=both.both, both=None), dataclasses.replace(both, both=None)


def _past_an_edge() -> Pair:
    def contender(rows: int) -> Contender:
        offset = np.broadcast_to(np.array([0.5, -1e4], np.float32), (1, 1, 1, 1, 25, 2))
        convolve = partial(jax_deform.deform_conv, boundary="edge")
        return alone(lambda x, kernel: convolve(x, offset, kernel), noise(1, rows, 640, 8), noise(5, 5, 8, 128))

    return contender(1024), contender(128)


def _turned_positions() -> np.ndarray:
    """They turn a frame by 17°, and enlarge it a little. None lies exactly between two pixels."""
    centre, cos, sin = np.array(_FRAME) / 2, np.cos(np.radians(17)), np.sin(np.radians(17))
    from_centre = np.moveaxis(np.indices(_FRAME), 0, -1) - centre
    return (0.9 * from_centre @ np.array([[cos, sin], [-sin, cos]]) + centre + 0.1234).astype(np.float32)


def _turn(x: np.ndarray, **options: Any) -> Contender:
    return alone(partial(jax_deform.resample, **options), x, _turned_positions())


def _beside_linear(channels: int, method: str) -> Pair:
    return _turn(noise(*_FRAME, channels), method=method), _turn(noise(*_FRAME, channels))


def _missing_data(channels: int) -> Pair:
    x = noise(*_FRAME, channels)
    return _turn(np.where(np.random.default_rng(0).random((*_FRAME, 1)) < 1 / 3, np.nan, x)), _turn(x)


def _beside_opencv(channels: int, method: str, boundary: str) -> Pair:
    import cv2  # A machine that times its GPU does not need OpenCV.

    x, positions = noise(*_FRAME, channels), _turned_positions()
    maps = [np.ascontiguousarray(positions[..., axis]) for axis in (1, 0)]
    flags = getattr(cv2, f"INTER_{method.upper()}"), None, getattr(cv2, _OPENCV_BORDERS[boundary])
    remap = partial(cv2.remap, x, *maps, *flags)
    ours = dataclasses.replace(_turn(x, method=method, boundary=boundary), both=None)
    assert ours.forward
    forward = ours.forward
    return (
        dataclasses.replace(ours, results=lambda: [np.asarray(forward())]),
        Contender(remap, results=lambda: [remap().reshape(x.shape)]),
    )


NEIGHBOURS: tuple[Comparison, ...] = (
    Comparison(
        "one-frame",
        "One frame of 192×320×64",
        "15 of 64×64×64",
        partial(_convs, {"batch": 1, "shape": (192, 320)}, {"batch": 15}),
    ),
    *(
        Comparison(
            f"groups-of-{odd}",
            f"Groups of {odd} channels",
            f"groups of {even}",
            partial(_convs, {"width": odd}, {"width": even}),
        )
        for odd, even in ((6, 8), (12, 16))
    ),
    *(
        Comparison(
            f"conv-{name}", f'A convolution with `"{name}"`', '`"zeros"`', partial(_convs, {"boundary": name}, {})
        )
        for name in ("wrap", "reflect")
    ),
    Comparison("volume-step", "48×48×48, 16→16 channels, forward+backward", "forward", _volume),
    Comparison("past-an-edge", 'Every tap past an `"edge"`, 1024×640, 5×5, 8→128', "128×640", _past_an_edge),
    *(
        Comparison(f"{method}-{n}", f'A `"{method}"` turn, C = {n}', '`"linear"`', partial(_beside_linear, n, method))
        for method in ("cubic", "bspline5")
        for n in (1, 3)
    ),
    *(
        Comparison(f"missing-{n}", f"A turn with a third of the pixels NaN, C = {n}", "none", partial(_missing_data, n))
        for n in (1, 3)
    ),
    *(
        Comparison(
            f"opencv-{method}-{boundary}-{n}",
            f'A `"{method}"` turn with `"{boundary}"`, C = {n}',
            "`cv2.remap`",
            partial(_beside_opencv, n, method, boundary),
        )
        for method, boundary in [("linear", name) for name in _OPENCV_BORDERS]
        + [("cubic", "zeros"), ("nearest", "zeros")]
        for n in (1, 3)
    ),
)
