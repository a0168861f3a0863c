"""Checkpoints depend on these names and shapes, and training on these first values."""

import jax
import numpy as np
import pytest
from layers.catalogue import LAYERS
from layers.harness import assert_close, jit, shapes

# Each sublayer's kernel; its bias has the size of the last axis. "" is the layer itself.
_KERNELS = {
    "DeformConv1D": {"": (3, 4, 6), "predictor": (3, 4, 6)},
    "DeformConv2D": {"": (3, 2, 2, 6), "predictor": (3, 2, 4, 36)},
    "DeformConv3D": {"": (2, 1, 3, 2, 3), "predictor": (2, 1, 3, 2, 18)},
    "DeformConvTranspose1D": {"": (4, 4, 6), "predictor": (1, 4, 8)},
    "DeformConvTranspose2D": {"": (3, 2, 4, 6), "predictor": (1, 1, 4, 54)},
    "DeformConvTranspose3D": {"": (2, 1, 2, 2, 3), "predictor": (1, 1, 1, 2, 16)},
    "DepthDeformConv2D": {"": (3, 3, 4, 3), "predictor": (3, 3, 4, 27)},
    "EquiConv2D": {"": (3, 3, 4, 6)},
    "DCNv3": {
        "input_proj": (4, 4),
        "dw_conv": (3, 3, 1, 4),
        "dw_norm": (4,),
        "offset": (4, 24),
        "mask": (4, 12),
        "center_feature_scale_proj": (4, 2),
        "output_proj": (4, 4),
    },
    "DCNv4": {
        "value_proj": (4, 4),
        "offset_mask_dw": (1, 3, 1, 4),
        "offset_mask": (4, 56),
        "center_feature_scale_proj": (4, 2),
        "output_proj": (4, 4),
    },
    "MultiScaleDeformAttention": {
        "value_proj": (6, 6),
        "sampling_offsets": (6, 48),
        "attention_weights": (6, 24),
        "output_proj": (6, 6),
    },
    "DeformPSRoIPool": {"offset_mask_fc1": (12, 5), "offset_mask_fc2": (5, 5), "offset_mask_fc3": (5, 18)},
    "DeformRoIAlign": {
        "offset_fc1": (24, 5),
        "offset_fc2": (5, 5),
        "offset_fc3": (5, 12),
        "mask_fc1": (24, 5),
        "mask_fc2": (5, 6),
    },
}


@pytest.mark.subset
@pytest.mark.parametrize("name", LAYERS)
def test_names_and_shapes(name):
    layer, flax, haiku = LAYERS[name], {}, {}
    for sublayer, shape in _KERNELS[name].items():
        path = sublayer and f"{sublayer}/"
        is_norm = sublayer == "dw_norm"
        flax |= {path + ("scale" if is_norm else "kernel"): shape, f"{path}bias": shape[-1:]}
        haiku[f"layer/{path}{'offset' if is_norm else 'b'}"] = shape[-1:]
        if "Transpose" in name and not sublayer:
            shape = (*shape[:-2], shape[-1], shape[-2])
        haiku[f"layer/{path}{'scale' if is_norm else 'w'}"] = shape
    assert shapes(layer.abstract_parameters("nnx")) == flax
    assert shapes(layer.abstract_parameters("linen")) == flax
    assert shapes(jax.eval_shape(layer.haiku().init, jax.random.key(0), *layer.inputs)) == haiku


@pytest.mark.parametrize("framework", ["nnx", "linen", "haiku"])
def test_options_remove_parameters(framework):
    def names(layer):
        return set(shapes(layer.abstract_parameters(framework)))

    offset = np.zeros((1, 1, 1, 3, 1))
    given = LAYERS["DeformConv1D"].but(call=lambda module, x: module(x, offset=offset))
    assert names(given.but(predict_offsets=False, use_bias=False)) == {"kernel"}
    assert names(LAYERS["DCNv4"].but(dw_kernel_size=None, center_feature_scale=False, output_bias=False)) == {
        *("value_proj/kernel", "value_proj/bias", "offset_mask/kernel", "offset_mask/bias", "output_proj/kernel")
    }
    for name in ("DeformPSRoIPool", "DeformRoIAlign"):
        expected = {f"offset_fc{number}/{leaf}" for number in (1, 2, 3) for leaf in ("kernel", "bias")}
        assert names(LAYERS[name].but(modulated=False)) == expected


# Drawing random numbers compiles slowly, so each framework takes some of the layers.
@pytest.mark.parametrize(
    ("name", "framework", "nonzero"),
    [
        ("DCNv3", "linen", {"input_proj/kernel", "dw_conv/kernel", "dw_norm/scale", "output_proj/kernel"}),
        ("DCNv4", "haiku", {"value_proj/kernel", "offset_mask_dw/kernel", "output_proj/kernel"}),
        ("DeformPSRoIPool", "nnx", {"offset_mask_fc1/kernel", "offset_mask_fc2/kernel"}),
        ("DeformRoIAlign", "haiku", {"offset_fc1/kernel", "offset_fc2/kernel", "mask_fc1/kernel"}),
    ],
)
def test_predictors_start_at_zero(name, framework, nonzero):
    parameters = jit(lambda: LAYERS[name].init(framework))()
    assert set(shapes(jax.tree.map(lambda leaf: leaf if np.any(leaf) else None, parameters))) == nonzero


@pytest.mark.parametrize("framework", ["nnx", "linen", "haiku"])
def test_attention_starts_with_a_spoke_for_each_head(framework):
    layer = LAYERS["MultiScaleDeformAttention"].but(np.zeros((5, 64)), np.zeros((18, 64)), np.zeros((5, 1, 2)))
    parameters = jit(lambda: layer.but(features=64, num_heads=8, num_points=2).init(framework))()
    compass = np.array([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    assert_close(parameters["sampling_offsets"]["bias"], np.stack([compass, 2 * compass] * 2, axis=1).ravel())
    assert not np.any(parameters["sampling_offsets"]["kernel"])
    assert not any(map(np.any, parameters["attention_weights"].values()))
    for name in ("value_proj", "output_proj"):
        assert np.abs(parameters[name]["kernel"]).max() == pytest.approx(np.sqrt(6 / 128), rel=0.01)  # Xavier-uniform.
