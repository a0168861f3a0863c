"""Random operators, geometries, dtypes, broadcasting and hostile coordinates, against the NumPy oracle.

The draws are the same on every run. For a long campaign, which prints its progress:

    JAX_DEFORM_TEST_CASES=100000 pytest -s tests/ops/test_properties.py

Add JAX_DEFORM_TEST_SEED=1 to draw other cases.
"""

import functools
import math
import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from support import operators as op
from support.case import DATA
from support.checks import DTYPES, check

CASES = int(os.environ.get("JAX_DEFORM_TEST_CASES", "480"))
SEED = int(os.environ.get("JAX_DEFORM_TEST_SEED", "0"))
INPUTS_PER_GEOMETRY = min(max(CASES // 600, 3), 150)  # Compiling costs as much as a hundred inputs.
PARTS = 4  # So that several processes can share them.

FAR = [65086, -65086, 2**24, 2**30 + 128, 2**31, -(2**31), 3e9, -3e9, 1e30, -1e30]
NON_FINITE = [np.nan, np.inf, -np.inf]


def one_of(*values):
    return st.sampled_from(values)


def per_axis(rank, values):
    return st.tuples(*[values] * rank)


@st.composite
def windows(draw, rank):
    """Every one has at least one output pixel."""
    size = draw(per_axis(rank, st.integers(1, (40, 8, 3)[rank - 1])))
    window = draw(per_axis(rank, st.integers(1, (5, 3, 2)[rank - 1])))
    dilation, padding = draw(per_axis(rank, one_of(1, 1, 2, 3))), []
    for length, taps, step in zip(size, window, dilation, strict=True):
        low = draw(st.integers(-1, 2))
        padding.append((low, max(draw(st.integers(-1, 2)), (taps - 1) * step + 1 - length - low)))
    padding = draw(one_of(tuple(padding), tuple(padding), "SAME", "SAME_LOWER"))
    strides = draw(per_axis(rank, one_of(1, 1, 2, 3)))
    return {"size": size, "window": window, "strides": strides, "padding": padding, "kernel_dilation": dilation}


def channels(draw, has_kernel):
    groups, feature_groups = draw(one_of(1, 2, 3, 4)), draw(one_of(1, 1, 2, 3, 8)) if has_kernel else 1
    unit = math.lcm(groups, feature_groups)
    count = unit * draw(one_of(*(n for n in (1, 2, 3, 4, 5, 8, 9, 16, 17, 33) if n * unit <= 40)))
    if not has_kernel:
        return {"channels": count, "groups": groups}
    features = feature_groups * draw(one_of(1, 2, 3, 4, 7, 8, 16, 17, 35))
    return {"channels": count, "groups": groups, "features": features, "feature_group_count": feature_groups}


def regions(draw, name):
    """Counts and scales are powers of two, so that the samples' positions are exact."""
    power = one_of(1, 2, 4)
    arguments = {"output_size": draw(per_axis(2, power)), "spatial_scale": 1 / draw(power), "queries": draw(power)}
    if name != "psroi_pool":
        return (
            arguments
            | {"aligned": draw(st.booleans())}
            | ({"sampling_ratio": draw(power)} if name == "roi_align" else {})
        )
    parts = draw(per_axis(2, st.integers(1, 3)))
    return arguments | {"samples_per_bin": draw(one_of(1, 2)), "group_size": draw(st.integers(1, 3)), "parts": parts}


@st.composite
def geometries(draw):
    """A builder that lacks only its seed."""
    name = draw(one_of(*op.WITH_ANY_RANK, "conv", *op.OPERATORS))
    rank = draw(one_of(2, 1, 3)) if name in op.WITH_ANY_RANK else 2
    arguments = {"batch": draw(one_of((), (1,), (2,), (3,), (2, 2)))} | channels(draw, name in op.WITH_KERNEL)
    window = draw(windows(rank))
    if name in op.WITH_ANY_RANK:
        arguments["boundary"] = draw(per_axis(rank, one_of("zeros", *op.BOUNDARIES)))
    if name in ("warp", "splat"):
        arguments["method"] = draw(
            one_of("linear", "linear", "nearest", "cubic", "catmull_rom", "bspline2", "bspline5")
        )
    if name in (*op.WITH_QUERIES, "warp", "splat"):
        arguments["size"] = window["size"]
    elif name == "equi":
        size = window["size"][0], window["size"][1] + 2 * window["window"][1]
        arguments |= {"size": size, "window": window["window"], "strides": window["strides"]}
    else:
        arguments |= window
    if name in ("sample", "correlate", "attention"):
        arguments |= {"queries": draw(st.integers(1, 20)), "points": draw(st.integers(1, 5))}
    if name == "attention":
        arguments["smaller"] = tuple(draw(st.lists(per_axis(2, st.integers(1, 5)), max_size=3)))
        counts = per_axis(len(arguments["smaller"]) + 1, st.integers(1, 5))
        arguments |= {
            "points_per_level": draw(st.none() | counts),
            "method": draw(one_of("linear", "linear", "discrete")),
        }
    if name in ("psroi_pool", "roi_align", "adaptive"):
        arguments |= regions(draw, name)
    if name not in op.WITH_GROUPS:
        del arguments["groups"]
    return functools.partial(op.OPERATORS[name], **arguments)


def variations(draw, case):
    """Which arrays are absent, which axes are shared, and each array's dtype."""
    optional = {"mask", "bias", "depth_offset"} | ({"weights"} if case.operator == "deform_sample" else set())
    absent = {name: None for name in case.arrays if name in optional and draw(one_of(False, False, True))}
    case, shared = case.replace(**absent), {}
    for name in case.batched:
        per_pixel = "offset" in case.arrays and "boxes" not in case.arrays and name not in ("x", "depth")
        axes = case.batch_rank + (case.arrays["offset"].shape[-1] if per_pixel else 0)
        shared[name] = [axis for axis in range(axes) if draw(one_of(False, False, False, True))]
    data = draw(one_of("float32", *DTYPES))
    dtypes = {name: data if name in DATA else draw(one_of(data, data, *DTYPES)) for name in case.floats}
    if "depth" in dtypes:  # Fading has a kink wherever two depths meet, which float32 could round across.
        dtypes["depth"] = "float64"
    return absent, shared, dtypes


def make_hostile(case, rng):
    """Replaces some coordinates by whole numbers, or far or non-finite ones."""
    values = [None, [-2, -1, 0, 1, 2], FAR, FAR + NON_FINITE][rng.integers(4)]
    if values is None or case.coordinates is None or (values[0] == -2 and "boxes" in case.arrays):
        return case
    array = case.arrays[case.coordinates]
    chosen = rng.random(array.shape) < rng.choice([1 / array.size, 0.05, 0.6])
    return case.replace(**{case.coordinates: np.where(chosen, rng.choice(values, array.shape), array)})


@pytest.mark.parametrize("part", [pytest.param(0, marks=pytest.mark.subset), *range(1, PARTS)])
def test_native_agrees_with_the_oracle(part):
    counts = {"geometries": 0, "cases": 0}

    @seed(SEED * PARTS + part)
    @settings(
        max_examples=-(-CASES // (PARTS * INPUTS_PER_GEOMETRY)),
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Each step of shrinking would compile, and the cases are small already.
        suppress_health_check=list(HealthCheck),
    )
    @given(geometries(), st.integers(0, 2**30), st.data())
    def agrees(build, first_seed, data):
        template = build()
        absent, shared, dtypes = variations(data.draw, template)
        some = st.sets(st.sampled_from(list(dtypes)), min_size=1)
        wanted = tuple(sorted(data.draw(st.just(dtypes) | some)))
        note(f"{absent=} {shared=} {dtypes=} {wanted=}")
        for case_seed in range(first_seed, first_seed + INPUTS_PER_GEOMETRY):
            case = build(seed=case_seed).replace(**absent)
            for name, axes in shared.items():
                case = case.shared(name, *axes)
            try:
                check(make_hostile(case, np.random.default_rng(case_seed)).astype(None, **dtypes), wanted=wanted)
            except AssertionError:
                note(f"{case_seed=}")
                raise
            counts["cases"] += 1
        counts["geometries"] += 1
        if counts["geometries"] % 25 == 0:
            jax.clear_caches()  # Compiled programs would use up the process's memory mappings.
            print(counts, flush=True)

    agrees()
    print(counts)
    assert counts["cases"] >= CASES / PARTS
