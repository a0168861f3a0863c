"""Where the published modules keep each parameter, and how it becomes ours. Values are never rescaled."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints
from jax_deform._layers import attention, dcn, deformable, pooling, sublayers
from jax_deform._layers.definition import Definition
from jax_deform.compat._checkpoint import Checkpoint, Parameters, input_width, read_affine
from jax_deform.compat._convolution_keys import read_convolution, read_plain

_UNPROJECTED = "for a module without projections, build the layer with project=False"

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
    definition: Definition, checkpoint: Checkpoint, widths: tuple[int, int] | None, plain: bool, predictor: str | None
) -> Parameters | None:
    """A layer's parameters, nested by name, or None if it has no counterpart in PyTorch.

    `widths` are the channels of the layer's input and of its guide. With None, the weights decide.
    """
    match definition:
        case deformable.DeformConv() | deformable.DepthDeformConv():
            if plain:
                return read_plain(definition, checkpoint, widths)
            return read_convolution(definition, checkpoint, widths, predictor)
        case _ if plain or predictor is not None:
            return None
        case dcn.DCNBlock() | attention.MultiScaleDeformAttention():
            _check_projections(definition, checkpoint)
            if isinstance(definition, attention.MultiScaleDeformAttention):
                _check_point_scales(definition, checkpoint)
            return _read_block(definition, checkpoint, definition.features)
        case pooling.RegionPooling():
            return _read_block(definition, checkpoint, widths[0] if widths else _pooled_width(definition, checkpoint))
    return None


def _stem(name: str) -> str:
    return _KEY_STEMS.get(name, f"{name}.")


def _if_missing(name: str) -> str:
    return f"check the layer's {_SWITCHED_BY[name]}" if name in _SWITCHED_BY else ""


def _check_projections(definition: dcn.DCNBlock | attention.MultiScaleDeformAttention, checkpoint: Checkpoint) -> None:
    """A layer has both projections or neither. A module with one, such as BEVFormer's, fits neither as it is."""
    is_v3 = isinstance(definition, dcn.DCNv3)
    first, last = "input_proj" if is_v3 else "value_proj", "output_proj"
    for present, absent in ((first, last), (last, first)):
        if f"{present}.weight" not in checkpoint or absent in checkpoint.children():
            continue
        *_, rows, columns = (1, 1, *checkpoint.shape(f"{present}.weight")[::-1])
        identity = f"{checkpoint.prefix + absent + '.weight'!r}: np.eye({rows}, {columns})"
        if absent == first or not isinstance(definition, dcn.DCNv4) or definition.output_bias:
            identity += f", {checkpoint.prefix + absent + '.bias'!r}: np.zeros({rows})"
        rebuild = "" if definition.project else "build the layer with project=True, and "
        raise ValueError(
            f"state_dict has {checkpoint.prefix + present!r} but no {absent}, and a layer cannot have just one"
            f" projection: {rebuild}load an identity as the other, by passing state_dict | {{{identity}}}"
        )
    if not definition.project:
        for key in ("value_proj.weight", "value_proj.bias", "output_proj.weight", "output_proj.bias"):
            checkpoint.refuse(key, "build it with project=True")


def _pooled_width(definition: pooling.RegionPooling, checkpoint: Checkpoint) -> int:
    first = definition.mlps[0].layer_names[0]
    pooled = input_width(checkpoint, f"{_stem(first)}weight", _if_missing(first))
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
    read = read_affine(checkpoint, "offset_mask.", (width, rows), True, bias_option="", sized_by=_SIZED_BY[dcn.DCNv4])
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
            parameters[name] = read_affine(
                checkpoint,
                stem,
                sublayer.kernel_shape,
                sublayer.use_bias,
                bias_option=bias_option,
                if_missing=_UNPROJECTED if name == "value_proj" else _if_missing(name),
                sized_by=sized_by,
            )
    return parameters
