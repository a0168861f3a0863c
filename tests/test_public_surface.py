"""Every public name and signature, written out. Changing one of these lines breaks users."""

import importlib
import inspect
import pkgutil

import pytest

import jax_deform

COMMON = "implementation=None, reproducible=False"
WINDOW = "strides=1, padding='SAME', kernel_dilation=1"
CONV = f"mask=None, {WINDOW}, feature_group_count=1, precision=None"
REGIONS = "output_size, spatial_scale=1.0, offset_scale=0.1"
TORCH_DCN = "kernel_size, stride=1, padding=0, dilation=1, *, groups, offset_scale=1.0, remove_center=False"

FUNCTIONS = {
    "jax_deform": {
        "deform_conv": f"x, offset, kernel, bias=None, *, {CONV}, boundary='zeros', {COMMON}",
        "deform_conv_transpose": f"x, offset, kernel, bias=None, *, output_shape, {CONV}, boundary='zeros', {COMMON}",
        "sampling_positions": f"offset, kernel_size, input_shape, *, {WINDOW}",
        "deform_sample": f"x, positions, weights=None, *, boundary='zeros', {COMMON}",
        "deform_aggregate": f"x, offset, weights, kernel_size, *, {WINDOW}, boundary='zeros', {COMMON}",
        "multi_scale_deform_attention": (
            f"value, spatial_shapes, locations, weights, *, points_per_level=None, method='linear', {COMMON}"
        ),
        "resample": f"x, positions, *, method='linear', boundary='zeros', fill_value=0, {COMMON}",
        "warp": f"x, flow, *, method='linear', boundary='zeros', fill_value=0, {COMMON}",
        "sample_points": f"x, points, *, method='linear', boundary='zeros', fill_value=0, {COMMON}",
        "splat_points": f"values, points, shape, *, method='linear', boundary='zeros', {COMMON}",
        "spline_coefficients": "x, degree, *, rank, boundary",
        "splat": f"x, flow, *, method='linear', boundary='zeros', {COMMON}",
        "deform_correlate": f"x, positions, query, *, boundary='zeros', {COMMON}",
        "deform_psroi_pool": f"x, boxes, offset=None, *, {REGIONS}, group_size, samples_per_bin=4, {COMMON}",
        "deform_roi_align": (
            f"x, boxes, offset=None, *, {REGIONS}, level=None, sampling_ratio=2, aligned=True, {COMMON}"
        ),
        "equi_conv": f"x, kernel, bias=None, *, strides=1, feature_group_count=1, precision=None, {COMMON}",
        "equi_offsets": "input_shape, kernel_size, *, strides=1",
        "depth_deform_conv": (
            f"x, depth, offset, kernel, bias=None, *, {CONV}, depth_offset=None, alpha=1.0, gated=False, {COMMON}"
        ),
    },
    "jax_deform.compat": {
        "deform_conv2d": f"input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None, *, {COMMON}",
        "grid_sample": f"input, grid, mode='bilinear', padding_mode='zeros', align_corners=False, *, {COMMON}",
        "roi_align": f"input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False, *, {COMMON}",
        "map_coordinates": f"input, coordinates, order, mode='constant', cval=0.0, *, prefilter=True, {COMMON}",
        "affine_grid": "theta, size, align_corners=False",
        "dcnv3": f"input, offset, mask, {TORCH_DCN}, {COMMON}",
        "dcnv4": f"input, offset_mask, {TORCH_DCN}, {COMMON}",
        "load_torch_state": "layer, state_dict, prefix='', *, plain=False, predictor=None",
        "convert_torch_state": "layer, state_dict, prefix='', *, plain=False, predictor=None",
    },
    "jax_deform.nnx": {"make_deformable": "model, where=None, *, options", "predictor_filter": "model"},
    "jax_deform.plot": {"sampling_points": "image, positions, ax=None", "offset_field": "offset, ax=None"},
}

PREDICTOR = "offset_groups=1, modulated=True, max_offset=None, mask_activation=twice_sigmoid, predict_offsets=True"
PREDICTOR += ", offset_activation=None"
OFFSETS = "guide=None, offset=None, mask=None"
DCN = "groups=4, offset_scale=1.0, dw_kernel_size=None, center_feature_scale=False, remove_center=False"
DCN += ", kernel_dilation=1"
POOLING = f"{REGIONS}, hidden_features=1024, modulated=False"
FLAX_TYPES = "dtype=None, param_dtype=float32, precision=None"
FLAX_WEIGHTS = f"use_bias=True, mask=None, {FLAX_TYPES}, kernel_init=init, bias_init=zeros"
FLAX_CONV = f"padding='SAME', input_dilation=1, kernel_dilation=1, feature_group_count=1, {FLAX_WEIGHTS}"
FLAX_TRANSPOSE = (
    f"padding='SAME', kernel_dilation=None, {FLAX_WEIGHTS}, transpose_kernel=False, promote_dtype=promote_dtype,"
    " preferred_element_type=None"
)
NNX_PARAMETERS = "rngs, kernel_metadata={}, bias_metadata={}"
HAIKU_WEIGHTS = "padding='SAME', with_bias=True, w_init=None, b_init=None, data_format='{layout}', mask=None"


def layers(conv, transpose, block, *, predictor=PREDICTOR, pooled="", conv_call="", any_call=""):
    """Each layer's methods, given what its framework puts in their signatures."""

    def layer(constructor, inputs, call_keywords=""):
        return {"__init__": f"{constructor}, {COMMON}", "__call__": f"{inputs}, *, {call_keywords}, {any_call}"}

    def deformable(constructor, inputs, more=""):
        methods = layer(f"{constructor}, {predictor}", f"{inputs}, {conv_call}", f"{OFFSETS}, {more}")
        return methods | {"offsets": f"{inputs}, *, {OFFSETS}, {more}, {any_call}"}

    def dcn(more=""):
        return layer(f"features, kernel_size=3, *, {DCN}, {more}, {block}", "x") | {"offsets": f"x, *, {any_call}"}

    surface = {}
    for rank, layout in enumerate(["NWC", "NHWC", "NDHWC"], 1):
        for name, constructor, more in (("DeformConv", conv, "flow=None"), ("DeformConvTranspose", transpose, "")):
            constructor = f"{constructor.replace('{layout}', layout)}, boundary='zeros'"
            surface[f"{name}{rank}D"] = deformable(constructor, "x", more)
    conv = conv.replace("{layout}", "NHWC")
    return surface | {
        "DepthDeformConv2D": deformable(f"{conv}, alpha=1.0, gated=False", "x, depth"),
        "EquiConv2D": layer(conv, f"x, {conv_call}"),
        "DCNv3": dcn(),
        "DCNv4": dcn("output_bias=True, project=True"),
        "MultiScaleDeformAttention": layer(
            f"features=256, *, num_heads=8, num_levels=4, num_points=4, value_features=None, offset_scale=0.5,"
            f" method='linear', project=True, {block}",
            "query, value, reference, spatial_shapes",
            "mask=None",
        )
        | {"locations": f"query, reference, spatial_shapes, *, {any_call}"},
        "DeformPSRoIPool": layer(f"{pooled}, *, {POOLING}, group_size, samples_per_bin=4, {block}", "x, boxes"),
        "DeformRoIAlign": layer(
            f"{pooled}, *, {POOLING}, sampling_ratio=2, aligned=True, {block}", "x, boxes", "level=None"
        ),
    }


LAYERS = {
    "jax_deform.nnx": layers(
        conv=f"in_features, out_features, kernel_size, strides=1, *, {FLAX_CONV}, promote_dtype=promote_dtype,"
        f" conv_general_dilated=conv_general_dilated, preferred_element_type=None, {NNX_PARAMETERS}",
        transpose=f"in_features, out_features, kernel_size, strides=None, *, {FLAX_TRANSPOSE}, {NNX_PARAMETERS}",
        block=f"{FLAX_TYPES}, rngs",
        predictor=f"{PREDICTOR}, guide_features=None",
        pooled="in_features",
        conv_call="out_sharding=None",
    ),
    "jax_deform.linen": layers(
        conv=f"features, kernel_size, strides=1, {FLAX_CONV}, promote_dtype=promote_dtype, conv_general_dilated=None,"
        " conv_general_dilated_cls=None, *",
        transpose=f"features, kernel_size, strides=None, {FLAX_TRANSPOSE}, *",
        block=FLAX_TYPES,
    ),
    "jax_deform.haiku": layers(
        conv=f"output_channels, kernel_shape, stride=1, rate=1, {HAIKU_WEIGHTS}, feature_group_count=1, name=None, *",
        transpose=f"output_channels, kernel_shape, stride=1, output_shape=None, {HAIKU_WEIGHTS}, name=None, *",
        block="name=None",
        any_call="precision=None",
    ),
}

MODULES = {*FUNCTIONS, *LAYERS, "jax_deform.onnx"}


def parse(signature):
    """The positional parameters in order, and the set of keyword-only ones."""
    positional, _, keywords = (list(filter(None, part.split(", "))) for part in signature.partition("*"))
    return positional, set(keywords)


def describe(function, ignore=()):
    """The same for a real function. A default that is a function or a type goes by its name."""
    positional, keywords = [], set()
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ignore:
            continue
        assert parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL), name
        if (default := parameter.default) is not parameter.empty:
            name += f"={repr(default) if isinstance(default, str) else getattr(default, '__name__', default)}"
        (positional.append if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else keywords.add)(name)
    return positional, keywords


@pytest.mark.parametrize("module", FUNCTIONS)
def test_function_signatures(module):
    for name, signature in FUNCTIONS[module].items():
        assert describe(getattr(importlib.import_module(module), name)) == parse(signature), name


@pytest.mark.subset
@pytest.mark.parametrize("module", LAYERS)
def test_layer_signatures(module):
    # Linen adds `parent` and `name` itself, where it sees fit.
    ignore = ("self", "parent", "name") if module == "jax_deform.linen" else ("self",)
    for name, methods in LAYERS[module].items():
        layer = getattr(importlib.import_module(module), name)
        for method, signature in methods.items():
            assert describe(getattr(layer, method), ignore) == parse(signature), f"{name}.{method}"
        ours = [vars(base) for base in layer.__mro__ if base.__module__.startswith("jax_deform")]
        functions = {key for members in ours for key, value in members.items() if inspect.isroutine(value)}
        others = functions - set(methods) - set(inspect.signature(layer.__init__).parameters)
        assert {key for key in others if not key.startswith("_")} <= {"setup"}, name


@pytest.mark.parametrize("name", FUNCTIONS | LAYERS)
def test_a_module_offers_these_names_and_no_others(name):
    module, expected = importlib.import_module(name), sorted([*FUNCTIONS.get(name, ()), *LAYERS.get(name, ())])
    assert sorted(module.__all__) == expected
    # A submodule becomes an attribute of its package once anything imports it.
    offered = [key for key in dir(module) if not key.startswith("_") and f"{name}.{key}" not in MODULES]
    assert offered == expected


def test_there_are_no_other_public_modules():
    found = {module.name for module in pkgutil.walk_packages(jax_deform.__path__, "jax_deform.")}
    public = {name for name in found if "._" not in name}
    assert public | {"jax_deform"} == MODULES
