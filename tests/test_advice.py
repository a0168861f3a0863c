"""Each test provokes an error that says what to do, does that, and succeeds. Advice that is code is run as written.

The advice of the loaders is followed in tests/compat, and that for a list of points in tests/ops/test_resampling.py.
"""

import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers.catalogue import LAYERS, LEVELS
from layers.harness import FRAMEWORKS, highest_precision, normal  # noqa: F401
from matplotlib.figure import Figure
from support import operators as op
from support.checks import assert_close

import jax_deform
from jax_deform import compat, plot

CONV, ATTENTION = LAYERS["DeformConv1D"], LAYERS["MultiScaleDeformAttention"]
QUERY, VALUE, REFERENCE = ATTENTION.inputs
OFFSET, MASK = np.zeros((2, 7, 1, 3, 1)), np.ones((2, 7, 1, 3))


def advice(pattern, function, *arguments, **keywords):
    """The groups of `pattern` in the error of the call."""
    with pytest.raises((TypeError, ValueError), match=pattern) as raised:
        function(*arguments, **keywords)
    return re.search(pattern, str(raised.value)).groups()


def advised(pattern, function, name, wrong, **names):
    """The value of the expression that the error of `function(wrong)` advises. It may use `name` and `names`."""
    (expression,) = advice(pattern, function, wrong)
    return eval(expression, {"jnp": jnp, name: wrong} | names)


def traced(case, name):
    return lambda array: jax.eval_shape(lambda: case.function()(case.arrays | {name: array}))


def assert_axis_is_restored(function, name, right, wrong, lacks="its channel axis"):
    mended = advised(rf"{name} lacks {lacks}, pass ({name}\[.*?\])", function, name, wrong)
    np.testing.assert_array_equal(mended, right, strict=True)
    function(mended)


def one_channel(build, batch):
    groups = {"groups": 1} if build in map(op.OPERATORS.get, op.WITH_GROUPS) else {}
    options = {op.transposed: {"features": 1}, op.psroi_pool: {"group_size": 1}}.get(build, {})
    return build(batch, channels=1, **groups, **options)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["unbatched", "batched"])
@op.each(*(name for name in op.OPERATORS if name != "attention"))
def test_a_forgotten_channel_axis(build, batch):
    case = one_channel(build, batch)
    assert_axis_is_restored(traced(case, "x"), "x", case.arrays["x"], case.arrays["x"][..., 0])


def test_the_image_is_blamed_before_the_flow():
    with pytest.raises(ValueError, match=r"^x of shape \(4, 16, 16\) has one axis too few for flow.*x\[\.\.\., None\]"):
        jax_deform.warp(np.ones((4, 16, 16)), np.ones((4, 16, 16, 2)))


@pytest.mark.parametrize("shapes", [{"offset": (3, 3, 4, 5, 2, 9, 2)}, {"mask": (1, 3, 4, 5, 2, 9)}], ids=str)
def test_no_channel_axis_is_advised_where_the_image_has_one(shapes):
    case = op.conv((3,)).replace(**{name: np.ones(shape) for name, shape in shapes.items()})
    with pytest.raises(ValueError, match="must have shape") as raised:
        jax.eval_shape(case.function(), case.arrays)
    assert "channel axis" not in str(raised.value)


@op.each(*op.WITH_COORDINATES)
def test_a_forgotten_batch_axis(build):
    case = build((1,))
    image = case.arrays[case.image]
    assert_axis_is_restored(traced(case, case.image), case.image, image, image[0], "a batch axis")


@op.cases(depth=(op.depth(), "depth"), query=(one_channel(op.correlate, (2,)), "query"))
def test_a_forgotten_last_axis(case):
    case, name = case
    assert_axis_is_restored(traced(case, name), name, case.arrays[name], case.arrays[name][..., 0], "its last axis")


@pytest.mark.parametrize("outputs", [3, 4], ids=["read as three groups", "read as no groups"])
def test_a_forgotten_channel_axis_in_torchvisions_layout(outputs):
    def convolve(image):
        return jax.eval_shape(compat.deform_conv2d, image, normal(3, 18, 2, 3), normal(outputs, 1, 3, 3))

    image = normal(3, 1, 4, 5)
    assert_axis_is_restored(convolve, "input", image, image[:, 0])


@pytest.mark.parametrize(("framework", "batch"), [("nnx", (3,)), *((framework, ()) for framework in FRAMEWORKS)])
@pytest.mark.parametrize("name", ["DeformConv2D", "DeformConvTranspose2D", "EquiConv2D"])
def test_a_layers_forgotten_channel_axis(name, framework, batch):
    """Linen and Haiku infer the channels, so to them a batch without any is one valid image."""
    x = normal(*batch, 4, 8, 1)
    layer = (
        LAYERS[name].but(x, feature_group_count=1, offset_groups=1) if name == "DeformConv2D" else LAYERS[name].but(x)
    )

    def call(image):
        return layer.but(call=lambda module, _: module(image)).trace(framework)

    assert_axis_is_restored(call, "x", x, x[..., 0])


def test_a_guides_forgotten_channel_axis():
    def call(guide):
        return CONV.but(call=lambda module, x: module(x, guide=guide)).trace("linen")

    assert_axis_is_restored(call, "guide", np.ones((2, 7, 1)), np.ones((2, 7)))


def levels_of(value, shapes, flat):
    levels = np.split(value, np.cumsum([np.prod(shape) for shape in shapes[:-1]]), axis=1)
    return [
        part if flat else part.reshape(2, *shape, *value.shape[2:]) for part, shape in zip(levels, shapes, strict=True)
    ]


@pytest.mark.parametrize("flat", [False, True], ids=["maps", "flattened"])
@pytest.mark.parametrize("smaller", [(3, 2), (4, 5)], ids=["different", "alike"])
def test_a_list_of_levels(smaller, flat):
    case = op.attention(smaller=(smaller,))
    value, attend = case.arrays["value"], traced(case, "value")
    levels = levels_of(value, case.options["spatial_shapes"], flat)
    joined = advised("join their pixels: (.*)", attend, "value", levels, batch=(2,), M=2, D=2)
    np.testing.assert_array_equal(joined, value)
    attend(joined)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("shapes", [LEVELS, ((3, 3), (3, 3))], ids=["different", "alike"])
def test_a_list_of_levels_in_a_layer(shapes, framework):
    def attend(value):
        return ATTENTION.but(call=lambda module, *_: module(QUERY, value, REFERENCE, shapes)).trace(framework)

    joined = advised("join their pixels: (.*)", attend, "value", levels_of(VALUE, shapes, False), batch=(2,), C=6)
    np.testing.assert_array_equal(joined, VALUE)
    attend(joined)


def test_values_without_an_axis_of_heads():
    case = op.attention()
    value = case.arrays["value"]
    split = advised("axis of heads, pass (.*)", traced(case, "value"), "value", value.reshape(2, 26, 4), M=2)
    np.testing.assert_array_equal(split, value)
    traced(case, "value")(split)


def test_a_reference_without_an_axis_of_levels():
    def attend(reference):
        return ATTENTION.but(QUERY, VALUE, reference).trace("linen")

    assert attend(advised("every level: pass (.*)", attend, "reference", REFERENCE[:, :, 0])).shape == QUERY.shape


def test_an_attention_mask_of_floats():
    def attend(mask):
        return ATTENTION.but(*ATTENTION.inputs, mask).trace("linen")

    valid = normal(2, 18) > 0
    for pattern, mask in (
        ("pass (.*) for an additive", np.where(valid, 0, -np.inf)),
        ("and (.*) for one", 1.0 * valid),
    ):
        mended = advised(pattern, attend, "mask", mask)
        np.testing.assert_array_equal(mended, valid, strict=True)
        attend(mended)


def test_traced_spatial_shapes():
    case = op.attention()

    def attend(shapes):
        return case.with_options(spatial_shapes=shapes).function()(case.arrays)

    advice("pass a tuple that jit does not trace", jax.jit(attend), case.options["spatial_shapes"])
    assert_close(jax.jit(attend, static_argnums=0)(case.options["spatial_shapes"]), case.analytic()[0])


@pytest.mark.parametrize(
    ("theirs", "pattern", "beyond"),
    [
        ("border", "called '(.*)'", 10),
        ("replicate", "called '(.*)'", 10),
        ("nearest", "called '(.*)'", 10),
        ("constant", "called '(.*)'", 0),
        ("circular", "called '(.*)'", 40),
        ("mirror", "called '(.*)'", 20),
        ("reflection", r"'(\w+)' for align_corners=True", 20),
        ("reflection", r"'(\w+)' for False", 10),
    ],
)
def test_another_librarys_boundary(theirs, pattern, beyond):
    """`beyond` is what that library reads one pixel before the first."""
    x = [[10.0], [20.0], [40.0]]
    (ours,) = advice(pattern, jax_deform.resample, x, [[-1.0]], boundary=theirs)
    assert jax_deform.resample(x, [[-1.0]], boundary=ours).item() == beyond


def test_integer_positions_on_a_very_long_axis():
    x = np.zeros((2**24 + 2, 1), np.float16)
    x[[7, -1], 0] = 1, 2
    advice("enable x64, or pass floats if all are smaller", jax_deform.resample, x, [[7]])
    assert jax_deform.resample(x, [[7.0]]).item() == 1
    with jax.enable_x64():
        assert jax_deform.resample(x, np.array([[2**24 + 1]], np.int32)).item() == 2


def warped(x, implementation):
    return jax_deform.warp(x, np.full((1, 1, 1, 2), 0.5), implementation=implementation)


def pooled(x, implementation):
    return compat.roi_align(x, np.array([[1, 0.0, 0.5, 2.0, 3.0]]), 2, sampling_ratio=1, implementation=implementation)


@pytest.mark.parametrize(
    ("function", "sizes", "platforms", "pattern"),
    [
        (warped, "2, h, w, 3", None, "pass implementation=(None) to export"),
        (pooled, "n, 4, 5, 3", None, "pass implementation=(None) to export"),
        (warped, "2, 4, 5, 3", ["tpu"], 'use implementation=(None) or (".*")'),
    ],
    ids=["symbolic pixels", "symbolic images", "another platform"],
)
def test_what_the_native_kernels_cannot_export(function, sizes, platforms, pattern):
    def export(implementation):
        exporting = jax.export.export(jax.jit(lambda x: function(x, implementation)), platforms=platforms)
        return exporting(jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), np.float32))

    x = normal(2, 4, 5, 3)
    for implementation in advice(pattern, export, "native"):
        program = export(eval(implementation))
        assert "@jax_deform" not in program.mlir_module()
        if platforms is None:  # Only a program for this machine can run.
            assert_close(program.call(x), function(x, "native"))


def calling(*arguments, **keywords):
    return {"call": lambda module, x: module(x, *arguments, **keywords)}


GUIDE = {"guide": np.zeros((2, 7, 4))}

# A layer, a mistake, the error's advice, and each way to follow it.
LAYER_MISTAKES = [
    (CONV, {"max_offset": 1, "offset_activation": abs}, "pass one", {"max_offset": 1}, {"offset_activation": abs}),
    (CONV, calling(mask=MASK), "pass both, offset alone", calling(offset=OFFSET, mask=MASK), calling(offset=OFFSET)),
    (CONV, calling(offset=OFFSET, **GUIDE), "pass one", calling(offset=OFFSET), calling(**GUIDE)),
    (CONV.but(predict_offsets=False), {}, "needs the caller's", calling(offset=OFFSET)),
    (CONV, calling(OFFSET, MASK), r"layer\(x, offset=offset, mask=mask\)", calling(offset=OFFSET, mask=MASK)),
    (CONV.but(padding="REFLECT"), {"boundary": "wrap"}, "boundary must be left out", {}),
    (
        CONV.but(padding="CAUSAL"),
        {"boundary": "wrap"},
        "'zeros' or 'edge'",
        {"boundary": "zeros"},
        {"boundary": "edge"},
    ),
    (ATTENTION.but(project=False), {"value_features": 3}, "must be None", {"value_features": None}),
]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("row", LAYER_MISTAKES, ids=lambda row: row[2])
def test_a_layers_mistake(row, framework):
    layer, mistake, pattern, *ways = row
    advice(pattern, layer.but(**mistake).trace, framework)
    for way in ways:
        assert layer.but(**way).trace(framework).shape[:2] == layer.inputs[0].shape[:2]


def test_flax_options_that_cannot_be_honoured():
    advice("a transposed layer upsamples", CONV.but(input_dilation=2).trace, "nnx")
    assert LAYERS["DeformConvTranspose1D"].trace("nnx").shape == (2, 14, 6)
    advice("must keep its default", CONV.but(conv_general_dilated=print).trace, "nnx")
    advice("must be a plain value", CONV.but(max_offset=nnx.Param(1.0)).trace, "nnx")
    assert CONV.but(conv_general_dilated=jax.lax.conv_general_dilated, max_offset=1.0).trace("nnx").shape == (2, 7, 6)


def test_plotting_a_batch():
    def field(offset):
        return plot.offset_field(offset, Figure().subplots())

    assert field(advised("as in (.*)", field, "offset", normal(2, 3, 4, 1, 9, 2))).collections
    images, points = normal(2, 5, 6, 8), normal(9, 2)
    advice("Pick one image of a batch, and one channel", plot.sampling_points, images, points, Figure().subplots())
    assert plot.sampling_points(images[0, ..., 0], points, Figure().subplots()).images


def test_each_advised_extra_installs_its_module():
    root = Path(__file__).parents[1]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sources = "".join(path.read_text("utf-8") for path in Path(jax_deform.__file__).parent.rglob("*.py"))
    needs = set(re.findall(r'require_framework\("(\w+)[\w.]*", extra="(\w+)"', sources))
    assert len(needs) >= 4
    for module, extra in needs:
        assert any(re.match(f"(dm-)?{module}", requirement) for requirement in extras[extra])
