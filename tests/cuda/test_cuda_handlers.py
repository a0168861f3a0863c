"""The CUDA handlers, called directly: they refuse buffers that disagree, and do what their plans say."""

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct

from jax_deform._backends.cuda import handlers
from jax_deform._backends.custom_call import custom_call
from jax_deform._core.geometry import Geometry

pytestmark = pytest.mark.usefixtures("cuda_kernels")

ATTRIBUTES = Geometry.window((3, 4), 2).attributes() | {"reproducible": True, "slabs": 1}
ABSENT = ShapeDtypeStruct((0,), np.uint8)
SHAPES = {"x": (2, 12, 8), "offset": (2, 3, 4, 2, 4, 2), "mask": (2, 3, 4, 2, 4), "origin": None}
SHAPES |= {"columns": (1, 2, 3, 4, 4, 8), "dx_so_far": None}
SHAPES |= {"dx": SHAPES["x"], "doffset": SHAPES["offset"], "dmask": SHAPES["mask"], "columns_out": None}


def buffers(target, changes):
    """Every type by name, and the names of the operands and of the results. A change is a shape, a type or None."""
    types = {k: ShapeDtypeStruct(t, np.float32) if isinstance(t, tuple) else t for k, t in (SHAPES | changes).items()}
    names = list(SHAPES)
    return types, *((names[:4], names[4:5]) if target == handlers.FORWARD else (names[:6], names[6:]))


def plan(target, workspace=2**16, attributes=ATTRIBUTES, **changes):
    types, *names = buffers(target, changes)
    inputs, results = ([ABSENT if types[k] is None else types[k] for k in some] for some in names)
    return handlers.plan(target, attributes, inputs, [*results, ShapeDtypeStruct((workspace,), np.uint8)])


def call(target, workspace=2**16, attributes=ATTRIBUTES, **changes):
    """With ones for x and the columns, and zeros for the rest."""
    types, inputs, results = buffers(target, changes)
    arrays = [
        None if types[k] is None else np.full(types[k].shape, k in ("x", "columns"), types[k].dtype) for k in inputs
    ]
    function = jax.jit(
        lambda arrays: custom_call(target, arrays, [types[k] for k in results], (), workspace, attributes)
    )
    return jax.device_get(function(arrays))


def test_the_unchanged_calls_work():
    (columns,) = call(handlers.FORWARD, mask=None)
    assert columns.sum() == 2 * 8 * (5 * 7)  # The taps inside the image.
    assert call(handlers.BACKWARD)[2].sum() == columns.sum()


BAD_FORWARD = {
    "x is needed": {"x": None},
    "x must be a batch": {"x": (2, 11, 8)},
    "x must be float32": {"x": ShapeDtypeStruct(SHAPES["x"], np.int32)},
    "offset must be a batch": {"offset": (2, 3, 4, 2, 3, 2)},
    "columns must be \\(": {"columns": (2, 3, 4, 4, 8)},
    "columns must be a batch": {"columns": (1, 2, 3, 3, 4, 8)},
    "columns must have 1 or 4 taps": {"columns": (1, 2, 3, 4, 2, 8)},
    "columns must hold 8 channels": {"columns": (2, 2, 3, 4, 4, 8)},
    "columns must have the whole batch": {"columns": (1, 1, 3, 4, 4, 8)},
    "columns must have the dtype of x": {"columns": ShapeDtypeStruct(SHAPES["columns"], np.float16)},
    "origin must be int32": {"origin": ShapeDtypeStruct((1,), np.int32)},
    "origin must have at most 1 shard axes": {"origin": ShapeDtypeStruct((1, 1, 2), np.int32)},
    "columns must have 1 tap for a filter": {"attributes": ATTRIBUTES | {"filters": np.ones(2 * 4 * 4, np.int64)}},
    "levels is missing": {"attributes": {}},
}
BAD_BACKWARD = {
    "x is needed for the gradients": {"x": None},
    "dx must have the shape of x": {"dx": (1, 12, 8)},
    "dx must be float32": {"dx": ShapeDtypeStruct(SHAPES["x"], np.float16)},
    "doffset must have an element for every sample": {"doffset": (2, 1, 4, 2, 4, 2)},
    "dmask must be a batch": {"dmask": (2, 3, 4, 1, 4)},
    "dx_so_far must have the dtype and shape": {"dx_so_far": (1, 12, 8)},
    "columns must have the dtype and shape of the cotangent": {"columns_out": (1, 2, 3, 4, 1, 8)},
    "columns need a cotangent for every sample": {"columns": (1, 1, 3, 4, 4, 8), "columns_out": (1, 1, 3, 4, 4, 8)},
    "columns need x": {"x": None, "doffset": None, "dmask": None, "columns_out": SHAPES["columns"]},
    "slabs must lie between": {"attributes": ATTRIBUTES | {"slabs": 0}},
    "the workspace must have at least": {"workspace": 4000},
}


@pytest.mark.parametrize("message", BAD_FORWARD | BAD_BACKWARD)
def test_bad_buffers(message):
    target = handlers.FORWARD if message in BAD_FORWARD else handlers.BACKWARD
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_deform: .*{message}"):
        call(target, **(BAD_FORWARD | BAD_BACKWARD)[message])


def layer(dtype="float32", width=8, size=(3, 4), images=2, image_examples=None, reproducible=False, slabs=1):
    """The changes for a 2×2 window with two offset groups of `width` channels."""
    x = (image_examples or images, size[0] * size[1], 2 * width)
    offset, mask = (images, *size, 2, 4, 2), (images, *size, 2, 4)
    return {
        "attributes": Geometry.window(size, 2).attributes() | {"reproducible": reproducible, "slabs": slabs},
        "x": ShapeDtypeStruct(x, dtype),
        "columns": ShapeDtypeStruct((1, images, *size, 4, 2 * width), dtype),
        **{"offset": offset, "mask": mask, "dx": x, "doffset": offset, "dmask": mask, "workspace": 2**22},
    }


CHOICES = {
    "float32": ("atomic", layer(width=64)),
    "narrow_half_precision": ("atomic", layer("bfloat16", 32)),
    "wide_half_precision": ("sorted", layer("float16", 64)),
    "wide_without_a_workspace": ("atomic", layer("bfloat16", 64) | {"workspace": 0}),
    "reproducible": ("sorted", layer(reproducible=True)),
    "two_digits": ("sorted", layer(size=(20, 20), reproducible=True)),
    "crowded": ("sorted", layer(images=256, image_examples=1)),
    "almost_crowded": ("atomic", layer(images=255, image_examples=1)),
    "crowded_over_its_slabs": ("sorted", layer(size=(20, 20), slabs=512)),
    "room_for_a_crowd": ("atomic", layer(size=(65, 64), images=1)),
    "only_dx_and_columns": (
        "sorted",
        layer(reproducible=True) | {"doffset": None, "dmask": None, "columns_out": (1, 2, 3, 4, 4, 16)},
    ),
    "only_dx": ("sorted", layer(reproducible=True) | {"x": None, "doffset": None, "dmask": None}),
    "no_dx": ("atomic", layer(reproducible=True) | {"dx": None}),
    "no_images": ("atomic", layer(images=0, image_examples=1, reproducible=True)),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_plan_gives_the_path_and_counts_the_launches(twin, name):
    path, changes = CHOICES[name]
    assert plan(handlers.BACKWARD, **changes).path == path
    for target in (handlers.BACKWARD, *([handlers.FORWARD] if changes["x"] is not None else [])):
        twin.launches = 0
        call(target, **changes)
        assert twin.launches == plan(target, **changes).launches


@pytest.mark.parametrize("options", [{"reproducible": True}, {"slabs": 100}], ids=["sorted", "crowds"])
def test_the_planned_workspace_is_enough_and_is_checked(options):
    changes = layer(size=(20, 20), **options)
    planned = plan(handlers.BACKWARD, **changes)
    needed = planned.fixed_bytes + 2 * (
        planned.bytes_per_example + planned.bytes_per_image + 400 * planned.bytes_per_pixel
    )
    dx, _, dmask, _ = call(handlers.BACKWARD, **changes | {"workspace": needed, "mask": None, "dmask": None})
    assert (dx.sum(), dmask) == (2 * 16 * 39**2, None)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"at least {needed} bytes"):
        call(handlers.BACKWARD, **changes | {"workspace": needed - 1})


@pytest.mark.parametrize(("size", "slabs_sort"), [((2**14, 2**14), True), ((2**15, 2**15), False)])
def test_past_the_sorted_limits_the_default_is_atomics(size, slabs_sort):
    planned = plan(handlers.BACKWARD, **layer("bfloat16", 64, size, images=1) | {"workspace": 2**60})
    assert (planned.path, planned.bytes_per_pixel) == ("atomic", 0)
    assert (planned.slab_bytes_per_pixel > 0) == slabs_sort
