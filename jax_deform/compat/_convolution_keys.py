"""Where the published convolutions keep their kernel and their predictor."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints
from jax_deform._layers.options import Activation, twice_sigmoid
from jax_deform._layers.predicting import PredictingConvolution
from jax_deform.compat._checkpoint import Checkpoint, Parameters, input_width, read_affine

_UNDILATED_PREDICTOR = "conv_offset_mask"  # CharlesShang's, which ignores its module's dilation.
_PREDICTOR_NAMES = ("conv_offset", _UNDILATED_PREDICTOR)  # The first is mmcv's.

_ALIKED = (
    "for ALIKED build the layer with modulated=False and its clip to max(H, W) / 4:"
    " offset_activation=lambda o: o.clip(-max(o.shape[-5:-3]) / 4, max(o.shape[-5:-3]) / 4)"
)


def _read_kernel(
    definition: PredictingConvolution, checkpoint: Checkpoint, stem: str, widths: tuple[int, int] | None
) -> Parameters:
    """A convolution layer's own kernel and bias."""
    # With strides of 2, "SAME_LOWER" happens to pad where PyTorch does.
    if max(definition.strides) > {"SAME": 1, "SAME_LOWER": 2}.get(str(definition.padding), math.inf):
        pads = tuple((extent - 1) // 2 for extent in definition.extents)
        raise ValueError(
            f"padding={definition.padding!r} with strides={definition.strides} reads other pixels than PyTorch does:"
            f" build the layer with the PyTorch layer's padding, usually padding={pads}"
        )
    width = widths[0] if widths else input_width(checkpoint, f"{stem}weight") * definition.feature_group_count
    sized_by = "numbers of features, kernel_size and feature_group_count"
    shape = definition.kernel_shape(width)
    return read_affine(checkpoint, stem, shape, definition.use_bias, bias_option="use_bias", sized_by=sized_by)


def read_plain(definition: PredictingConvolution, checkpoint: Checkpoint, widths: tuple[int, int] | None) -> Parameters:
    for predictor in (*_predictor_places(checkpoint), checkpoint.child("offset_conv")):
        predictor.refuse("weight", "plain=True would zero this trained predictor, so leave plain out")
    parameters = _read_kernel(definition, checkpoint, "", widths)
    if not definition.predict_offsets:
        return parameters
    _check_plain_at_zero(definition)
    width = widths[1] if widths else parameters["kernel"].shape[-2] * definition.feature_group_count
    shape = (*definition.kernel_size, width, definition.predictor_features)
    return parameters | {"predictor": {"kernel": jnp.zeros(shape), "bias": jnp.zeros(shape[-1])}}


def _check_plain_at_zero(definition: PredictingConvolution) -> None:
    """A zeroed predictor gives the plain convolution only if its activations then move nothing and scale nothing."""
    taps = (1,) * (1 + definition.rank) + (definition.offset_groups, definition.taps)
    for name, activation, shape, expected in (
        ("mask_activation", definition.mask_activation if definition.modulated else None, taps, 1),
        ("offset_activation", definition.offset_activation, (*taps, definition.rank), 0),
    ):
        if activation is None:
            continue
        with jax.ensure_compile_time_eval():
            values = np.asarray(activation(jnp.zeros(shape, jnp.float32)), np.float64)
        if (wrong := values[~np.isclose(values, expected, rtol=0, atol=1e-6)]).size:
            raise ValueError(
                f"plain=True needs a layer whose {name} is {expected} at 0, or the layer would differ from the plain"
                f" convolution, got {wrong[0]:g}: build it without {name}"
            )


def read_convolution(
    definition: PredictingConvolution, checkpoint: Checkpoint, widths: tuple[int, int] | None
) -> Parameters:
    stem = "regular_conv." if "regular_conv.weight" in checkpoint else ""  # BiRefNet's and ALIKED's.
    parameters = _read_kernel(definition, checkpoint, stem, widths)
    if definition.predict_offsets:
        read = _read_separate_predictors if stem else _read_predictor
        return parameters | {"predictor": read(definition, checkpoint, widths[1] if widths else None)}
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
    return expected or input_width(predictor, "weight")


def _predictor_places(checkpoint: Checkpoint) -> list[Checkpoint]:
    return [*map(checkpoint.child, _PREDICTOR_NAMES), *checkpoint.siblings("_offset")]


def _read_predictor(definition: PredictingConvolution, checkpoint: Checkpoint, width: int | None) -> Parameters:
    places = _predictor_places(checkpoint)
    found = [place for place in places if "weight" in place]
    if len(found) != 1:
        keys = [f"{place.prefix}weight" for place in found or places]
        fix = (
            "remove the others"
            if found
            else "for a plain convolution's weights pass plain=True, and for torchvision's DeformConv2d build the layer"
            " with predict_offsets=False"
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
    parameters = read_affine(found[0], "", shape, True, bias_option="", sized_by="modulated and offset_groups")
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
        return read_affine(checkpoint, stem, shape, True, bias_option="", if_missing=if_missing, sized_by=sized_by)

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
