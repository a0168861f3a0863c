"""Where the published modules keep each parameter, and how it becomes ours. Values are never rescaled."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints
from jax_deform._layers import attention, dcn, deformable, pooling, sublayers
from jax_deform._layers.definition import Definition
from jax_deform._layers.options import Activation, twice_sigmoid
from jax_deform._layers.predicting import PredictingConvolution
from jax_deform.compat._checkpoint import Checkpoint

Parameters = dict[str, Any]

_UNDILATED_PREDICTOR = "conv_offset_mask"  # CharlesShang's, which ignores its module's dilation.
_PREDICTOR_NAMES = ("conv_offset", _UNDILATED_PREDICTOR)  # The first is mmcv's.

_UNPROJECTED = "for a module without projections, build the layer with project=False"
_ALIKED = (
    "for ALIKED build the layer with modulated=False and its clip to max(H, W) / 4:"
    " offset_activation=lambda o: o.clip(-max(o.shape[-5:-3]) / 4, max(o.shape[-5:-3]) / 4)"
)

# A stem is how a sublayer's keys start. These sublayers have another stem than their name and a dot.
_KEY_STEMS = {
    "dw_conv": "dw_conv.0.",
    "dw_norm": "dw_conv.1.1.",
    "center_feature_scale_proj": "center_feature_scale_proj_",
    **{f"{mlp}{n + 1}": f"{mlp}.{2 * n}." for mlp in ("offset_fc", "mask_fc", "offset_mask_fc") for n in range(3)},
}

# For errors: the option that adds or removes each of these sublayers.
_SWITCHED_BY = {
    "center_feature_scale_proj": "center_feature_scale",
    "offset_mask_dw": "dw_kernel_size",
    "mask_fc1": "modulated and its class",
    "offset_mask_fc1": "modulated and its class",
    "offset_fc1": "modulated",
}

# For errors: the options that decide the shapes of a layer's parameters.
_SIZED_BY: dict[type, str] = {
    dcn.DCNv3: "features, groups, kernel_size, dw_kernel_size and remove_center",
    dcn.DCNv4: "features, groups, kernel_size, dw_kernel_size and remove_center",
    attention.MultiScaleDeformAttention: "features, num_heads, value_features, num_levels and num_points",
    pooling.DeformPSRoIPool: "in_features, output_size, group_size and hidden_features",
    pooling.DeformRoIAlign: "in_features, output_size and hidden_features",
}


def read_parameters(
    definition: Definition, checkpoint: Checkpoint, widths: tuple[int, int] | None
) -> Parameters | None:
    """A layer's parameters, nested by name, or None if it has no counterpart in PyTorch.

    `widths` are the channels of the layer's input and of its guide. Linen gives None, and the weights decide.
    """
    match definition:
        case dcn.DCNBlock() | attention.MultiScaleDeformAttention():
            if not definition.project:
                for key in ("value_proj.weight", "value_proj.bias", "output_proj.weight", "output_proj.bias"):
                    checkpoint.refuse(key, "build it with project=True")
            if isinstance(definition, attention.MultiScaleDeformAttention):
                _check_point_scales(definition, checkpoint)
            return _read_block(definition, checkpoint, definition.features)
        case pooling.RegionPooling():
            return _read_block(definition, checkpoint, widths[0] if widths else _pooled_width(definition, checkpoint))
        case deformable.DeformConv() | deformable.DepthDeformConv():
            return _read_convolution(definition, checkpoint, widths)
    return None


def _read_affine(
    checkpoint: Checkpoint,
    stem: str,
    shape: Ints,
    use_bias: bool,
    *,
    bias_option: str,
    if_missing: str = "",
    sized_by: str,
) -> Parameters:
    """A dense or convolutional layer, from PyTorch's (out, in, *k) to `shape`, which is (*k, in, out)."""
    weight = checkpoint.read(f"{stem}weight", (shape[-1], shape[-2], *shape[:-2]), if_missing, sized_by)
    parameters = {"kernel": jnp.moveaxis(weight, (0, 1), (-1, -2))}
    if not use_bias:
        checkpoint.refuse(f"{stem}bias", f"build it with {bias_option}=True")
        return parameters
    if_missing = bias_option and f"build the layer with {bias_option}=False"
    return parameters | {"bias": checkpoint.read(f"{stem}bias", shape[-1:], if_missing, sized_by)}


def _input_width(checkpoint: Checkpoint, key: str, if_missing: str = "") -> int:
    shape = checkpoint.shape(key, if_missing)
    return shape[1] if len(shape) > 1 else 1  # A wrong rank is reported when the array is read.


def _stem(name: str) -> str:
    return _KEY_STEMS.get(name, f"{name}.")


def _if_missing(name: str) -> str:
    return f"check the layer's {_SWITCHED_BY[name]}" if name in _SWITCHED_BY else ""


def _pooled_width(definition: pooling.RegionPooling, checkpoint: Checkpoint) -> int:
    first = definition.mlps[0].layer_names[0]
    pooled = _input_width(checkpoint, f"{_stem(first)}weight", _if_missing(first))
    return max(pooled // math.prod(definition.output_size), 1) * definition.channels_per_feature


def _check_point_scales(definition: attention.MultiScaleDeformAttention, checkpoint: Checkpoint) -> None:
    """RT-DETRv2 and D-FINE store 1 / P for each point, which tells (3, 6, 3) from 4 where the shapes cannot."""
    counts = np.repeat(definition.level_points, definition.level_points)
    for key in filter(checkpoint.__contains__, ("n_points_scale", "num_points_scale")):
        with jax.ensure_compile_time_eval():
            scales = checkpoint.read(key, checkpoint.shape(key), "", "")
        if isinstance(scales, jax.core.Tracer):  # A traced array has only a shape to check.
            checkpoint.read(key, counts.shape, "", "num_levels and num_points")
            continue
        stored = np.asarray(scales, np.float64)
        if stored.shape != counts.shape or not np.allclose(stored * counts, 1, rtol=2**-8):  # Loose, for bfloat16.
            points = _level_points(stored.ravel())
            fix = f"build it with num_levels={len(points)}, num_points={points}" if points else "check the checkpoint"
            raise ValueError(
                f"state_dict[{checkpoint.prefix + key!r}] must hold 1 / P for each point of a level of P, got {scales},"
                f" but the layer has num_levels={definition.num_levels}, num_points={definition.level_points}: {fix}"
            )


def _level_points(scales: np.ndarray) -> Ints:
    """The number of points on each level that `scales` implies, or () if no numbers fit."""
    points: Ints = ()
    while scales.size:
        count = round(1 / scales[0]) if 0.5 / scales.size < scales[0] <= 1 else 0
        if not 0 < count <= scales.size or not np.allclose(scales[:count] * count, 1, rtol=2**-8):
            return ()
        points, scales = (*points, count), scales[count:]
    return points


def _read_offset_mask(definition: dcn.DCNv4, checkpoint: Checkpoint, width: int) -> Parameters:
    """Some checkpoints lack the rows that pad the predictor's result. The layer never reads them, so zeros do."""
    unpadded = checkpoint.shape("offset_mask.weight")[:1] == (definition.unpadded_features,)
    rows = definition.unpadded_features if unpadded else definition.packed_features
    read = _read_affine(checkpoint, "offset_mask.", (width, rows), True, bias_option="", sized_by=_SIZED_BY[dcn.DCNv4])
    padding = (0, definition.packed_features - rows)
    return {"kernel": jnp.pad(read["kernel"], [(0, 0), padding]), "bias": jnp.pad(read["bias"], padding)}


def _read_block(definition: Definition, checkpoint: Checkpoint, width: int) -> Parameters:
    described = definition.sublayers(width)
    for name in _SWITCHED_BY:
        if name not in described:
            checkpoint.refuse(f"{_stem(name)}weight", _if_missing(name))
    sized_by = _SIZED_BY[type(definition)]
    parameters = {}
    for name, sublayer in described.items():
        stem = _stem(name)
        if isinstance(sublayer, sublayers.LayerNorm):
            scale, bias = (
                checkpoint.read(stem + key, (sublayer.num_features,), "", sized_by) for key in ("weight", "bias")
            )
            parameters[name] = {"scale": scale, "bias": bias}
        elif isinstance(definition, dcn.DCNv4) and name == "offset_mask":
            parameters[name] = _read_offset_mask(definition, checkpoint, width)
        else:
            bias_option = "output_bias" if isinstance(definition, dcn.DCNv4) and name == "output_proj" else ""
            parameters[name] = _read_affine(
                checkpoint,
                stem,
                sublayer.kernel_shape,
                sublayer.use_bias,
                bias_option=bias_option,
                if_missing=_UNPROJECTED if name == "value_proj" else _if_missing(name),
                sized_by=sized_by,
            )
    return parameters


def _read_convolution(
    definition: PredictingConvolution, checkpoint: Checkpoint, widths: tuple[int, int] | None
) -> Parameters:
    # With strides of 2, "SAME_LOWER" happens to pad where PyTorch does.
    if max(definition.strides) > {"SAME": 1, "SAME_LOWER": 2}.get(str(definition.padding), math.inf):
        pads = tuple((extent - 1) // 2 for extent in definition.extents)
        raise ValueError(
            f"padding={definition.padding!r} with strides={definition.strides} reads other pixels than PyTorch does:"
            f" build the layer with the PyTorch layer's padding, usually padding={pads}"
        )
    stem = "regular_conv." if "regular_conv.weight" in checkpoint else ""  # BiRefNet's and ALIKED's.
    width, guide_width = widths or (_input_width(checkpoint, f"{stem}weight") * definition.feature_group_count, None)
    sized_by = "numbers of features, kernel_size and feature_group_count"
    shape = definition.kernel_shape(width)
    parameters = _read_affine(checkpoint, stem, shape, definition.use_bias, bias_option="use_bias", sized_by=sized_by)
    if definition.predict_offsets:
        read = _read_separate_predictors if stem else _read_predictor
        return parameters | {"predictor": read(definition, checkpoint, guide_width)}
    # Two predictors may be left over, since users run them as layers of their own: detectron2's, which is a sibling of
    # the convolution, and an undilated one beside a dilated layer.
    for name in _PREDICTOR_NAMES + (("modulator_conv",) if stem else ()):
        if name != _UNDILATED_PREDICTOR or not _is_dilated(definition):
            checkpoint.refuse(f"{name}.weight", "build it with predict_offsets=True")
    if stem:
        checkpoint.refuse("offset_conv.weight", f"build it with predict_offsets=True, and {_ALIKED}")
    return parameters


def _is_dilated(definition: PredictingConvolution) -> bool:
    return definition.extents != definition.kernel_size  # Dilation does nothing along an axis with one tap.


def _guide_width(predictor: Checkpoint, expected: int | None) -> int:
    """The channels that a stored predictor reads. NNX has built its own, for `expected` channels."""
    shape = predictor.shape("weight")
    if len(shape) > 2 and expected not in (None, shape[1]):
        raise ValueError(
            f"state_dict[{predictor.prefix + 'weight'!r}] of shape {shape} reads {shape[1]} channels, but the layer's"
            f" predictor reads {expected}: build it with guide_features={shape[1]}, and call it with such a guide"
        )
    return expected or _input_width(predictor, "weight")


def _read_predictor(definition: PredictingConvolution, checkpoint: Checkpoint, width: int | None) -> Parameters:
    places = [*map(checkpoint.child, _PREDICTOR_NAMES), *checkpoint.siblings("_offset")]
    found = [place for place in places if "weight" in place]
    if len(found) != 1:
        keys = [f"{place.prefix}weight" for place in found or places]
        fix = (
            "remove the others"
            if found
            else "for weights without a predictor, build the layer with predict_offsets=False"
        )
        raise ValueError(f"state_dict must have one of the predictor keys {keys}, got {len(found)}: {fix}")
    if f"{_UNDILATED_PREDICTOR}.weight" in checkpoint and _is_dilated(definition):
        raise ValueError(
            f"state_dict[{found[0].prefix + 'weight'!r}] is an undilated predictor's, but the layer would run it with"
            f" kernel_dilation={definition.kernel_dilation}: build the layer with predict_offsets=False, load the same"
            " keys into a second layer with kernel_dilation=1 and the predictor's padding, and pass its offsets:"
            " offset, mask = undilated.offsets(x); layer(x, offset=offset, mask=mask)"
        )
    shape = (*definition.kernel_size, _guide_width(found[0], width), definition.predictor_features)
    parameters = _read_affine(found[0], "", shape, True, bias_option="", sized_by="modulated and offset_groups")
    _check_activation(definition, found[0], jax.nn.sigmoid, "a plain sigmoid", "with mask_activation=jax.nn.sigmoid")
    return parameters


def _read_separate_predictors(
    definition: PredictingConvolution, checkpoint: Checkpoint, width: int | None
) -> Parameters:
    """BiRefNet has one convolution for the offsets and one for the mask, and ALIKED only the first."""
    points = definition.offset_groups * definition.taps
    channels = _guide_width(checkpoint.child("offset_conv"), width)

    def read(stem: str, features: int, if_missing: str = "") -> Parameters:
        shape, sized_by = (*definition.kernel_size, channels, features), "offset_groups"
        return _read_affine(checkpoint, stem, shape, True, bias_option="", if_missing=if_missing, sized_by=sized_by)

    offsets = read("offset_conv.", points * definition.rank)
    if "modulator_conv.weight" not in checkpoint:
        _refuse_unknown_mask(checkpoint, (points, channels, *definition.kernel_size))
    if not definition.modulated:
        checkpoint.refuse("modulator_conv.weight", "build it with modulated=True and no offset_activation")
        if definition.offset_activation is None and definition.max_offset is None:
            raise ValueError(
                f"state_dict[{checkpoint.prefix + 'offset_conv.weight'!r}] predicts offsets that ALIKED clips, but the"
                f" layer does not bound them: {_ALIKED}. For a module that does not clip, pass lambda o: o"
            )
        return offsets
    logits = read("modulator_conv.", points, _ALIKED)
    _check_activation(
        definition, checkpoint.child("modulator_conv"), twice_sigmoid, "2 * sigmoid", "without mask_activation"
    )
    return {name: jnp.concatenate([offsets[name], logits[name]], axis=-1) for name in offsets}


def _refuse_unknown_mask(checkpoint: Checkpoint, shape: Ints) -> None:
    """A block with a mask predictor under another name would pass for ALIKED's, and lose its mask."""
    for name in checkpoint.children():
        if name not in ("regular_conv", "offset_conv") and checkpoint.shape(f"{name}.weight") == shape:
            raise ValueError(
                f"state_dict[{checkpoint.prefix + name + '.weight'!r}] has the shape of a mask predictor, but its"
                " activation is unknown: rename it to modulator_conv if that is 2 * sigmoid, or remove it if it is"
                " something else's weight"
            )


def _check_activation(
    definition: PredictingConvolution, predictor: Checkpoint, expected: Activation, called: str, fix: str
) -> None:
    if definition.modulated and definition.mask_activation is not expected:
        name = getattr(definition.mask_activation, "__name__", definition.mask_activation)
        raise ValueError(
            f"state_dict[{predictor.prefix + 'weight'!r}] predicts a mask for {called}, but the layer's activation is"
            f" {name}: build it {fix}"
        )
