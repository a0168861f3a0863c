"""Where the published convolutions keep their kernel and their predictor."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._layers.options import Activation, twice_sigmoid
from jax_deform._layers.predicting import PredictingConvolution
from jax_deform.compat._checkpoint import Checkpoint, Parameters, input_width, read_affine
from jax_deform.compat._predictor_search import Lookalike, mask_predictors, offset_predictors

_UNDILATED_PREDICTOR = "conv_offset_mask"  # CharlesShang's, which ignores its module's dilation.
_PREDICTOR_NAMES = ("conv_offset", _UNDILATED_PREDICTOR)  # The first is mmcv's.

_RUN_APART = (
    "build the layer with predict_offsets=False, port the predictor as a module of its own, and pass its results as"
    " layer(x, offset=offset, mask=mask)"
)
_ALIKED = (
    "for ALIKED build the layer with modulated=False and its clip to max(H, W) / 4:"
    " offset_activation=lambda o: o.clip(-max(o.shape[-5:-3]) / 4, max(o.shape[-5:-3]) / 4)"
)


def _kernel_stem(checkpoint: Checkpoint) -> str:
    return "regular_conv." if "regular_conv.weight" in checkpoint else ""  # BiRefNet's and ALIKED's.


def _has_separate_predictors(checkpoint: Checkpoint) -> bool:
    return "regular_conv.weight" in checkpoint and "offset_conv.weight" in checkpoint


def _read_kernel(
    definition: PredictingConvolution, checkpoint: Checkpoint, widths: tuple[int, int] | None
) -> Parameters:
    """A convolution layer's own kernel and bias."""
    stem = _kernel_stem(checkpoint)
    # With strides of 2, "SAME_LOWER" happens to pad where PyTorch does.
    if max(definition.strides) > {"SAME": 1, "SAME_LOWER": 2}.get(str(definition.padding), math.inf):
        # Haiku would read two bare ints as one (low, high) pair, so the advice gives a pair for each axis.
        pads = tuple(((extent - 1) // 2,) * 2 for extent in definition.extents)
        raise ValueError(
            f"padding={definition.padding!r} with strides={definition.strides} reads other pixels than PyTorch does:"
            f" build the layer with the PyTorch layer's padding, usually padding={pads}"
        )
    width = widths[0] if widths else input_width(checkpoint, f"{stem}weight") * definition.feature_group_count
    sized_by = "numbers of features, kernel_size and feature_group_count"
    shape = definition.kernel_shape(width)
    return read_affine(checkpoint, stem, shape, definition.use_bias, bias_option="use_bias", sized_by=sized_by)


def read_plain(definition: PredictingConvolution, checkpoint: Checkpoint, widths: tuple[int, int] | None) -> Parameters:
    separate = [checkpoint.child("offset_conv")] if _has_separate_predictors(checkpoint) else []
    for predictor in _predictor_places(checkpoint) + separate:
        predictor.refuse("weight", "plain=True would zero this trained predictor, so leave plain out")
    parameters = _read_kernel(definition, checkpoint, widths)
    if lookalikes := _lookalikes(definition, checkpoint):
        raise ValueError(
            f"plain=True would drop a trained predictor. {_described(lookalikes)}: leave plain out, and"
            f" {_how_to_load(definition, lookalikes)}. If it serves another layer, leave its keys out of state_dict"
        )
    if not definition.predict_offsets:
        return parameters
    _check_plain_at_zero(definition)
    width = widths[1] if widths else parameters["kernel"].shape[-2] * definition.feature_group_count
    shape = (*definition.kernel_size, width, definition.predictor_features)
    return parameters | {"predictor": {"kernel": jnp.zeros(shape), "bias": jnp.zeros(shape[-1])}}


def _mask_shape(definition: PredictingConvolution, batch: int) -> tuple[int, ...]:
    """For `batch` images of one pixel."""
    return (batch, *[1] * definition.rank, definition.offset_groups, definition.taps)


def _evaluated(name: str, activation: Activation, arguments: np.ndarray) -> np.ndarray:
    """The activation's values, even while the loader is being traced."""
    with jax.ensure_compile_time_eval():
        values = activation(jnp.asarray(arguments, jnp.float32))
    if isinstance(values, jax.core.Tracer):
        raise ValueError(f"{name} must not depend on a traced value, because the loader checks its results")
    return np.asarray(values, np.float64)


def _check_plain_at_zero(definition: PredictingConvolution) -> None:
    """A zeroed predictor gives the plain convolution only if its activations then move nothing and scale nothing."""
    taps = _mask_shape(definition, batch=1)
    for name, activation, shape, expected in (
        ("mask_activation", definition.mask_activation if definition.modulated else None, taps, 1),
        ("offset_activation", definition.offset_activation, (*taps, definition.rank), 0),
    ):
        if activation is None:
            continue
        values = _evaluated(name, activation, np.zeros(shape))
        if (wrong := values[~np.isclose(values, expected, rtol=0, atol=1e-6)]).size:
            raise ValueError(
                f"plain=True needs a layer whose {name} is {expected} at 0, or the layer would differ from the plain"
                f" convolution, got {wrong[0]:g}: build it without {name}"
            )


def read_convolution(
    definition: PredictingConvolution, checkpoint: Checkpoint, widths: tuple[int, int] | None, predictor: str | None
) -> Parameters:
    """`predictor` is the predictor's whole name in the state dict, or None to look under the names that we know."""
    parameters, width = _read_kernel(definition, checkpoint, widths), widths[1] if widths else None
    if not definition.predict_offsets:
        if predictor is not None:
            raise ValueError(f"predictor is {predictor!r}, but the layer has none: build it with predict_offsets=True")
        _refuse_runnable_predictors(definition, checkpoint)
        return parameters
    if predictor is not None:
        stored = _named_predictor(checkpoint, predictor)
        if not _has_separate_predictors(checkpoint) or stored.name != checkpoint.child("offset_conv").name:
            return parameters | {"predictor": _read_predictor(definition, checkpoint, stored, width)}
    if _has_separate_predictors(checkpoint):
        return parameters | {"predictor": _read_separate_predictors(definition, checkpoint, width)}
    stored = _known_predictor(definition, checkpoint)
    return parameters | {"predictor": _read_predictor(definition, checkpoint, stored, width)}


def _refuse_runnable_predictors(definition: PredictingConvolution, checkpoint: Checkpoint) -> None:
    """Users run some predictors as layers of their own, so those may be left over.

    They are detectron2's, which is a sibling of the convolution, and any whose window is not the layer's.
    """
    fixes = dict.fromkeys(_PREDICTOR_NAMES, "build it with predict_offsets=True")
    if _is_dilated(definition):
        del fixes[_UNDILATED_PREDICTOR]
    if _kernel_stem(checkpoint):
        fixes["modulator_conv"] = "build it with predict_offsets=True"
        fixes["offset_conv"] = f"build it with predict_offsets=True, and {_ALIKED}"
    for name, fix in fixes.items():
        if f"{name}.weight" in checkpoint and not _has_other_window(definition, checkpoint.shape(f"{name}.weight")):
            checkpoint.refuse(f"{name}.weight", fix)


def _has_other_window(definition: PredictingConvolution, shape: tuple[int, ...]) -> bool:
    """Whether a weight of `shape` is a convolution's of the layer's rank, but not of its kernel size."""
    return len(shape) == definition.rank + 2 and shape[2:] != definition.kernel_size


def _is_dilated(definition: PredictingConvolution) -> bool:
    return definition.extents != definition.kernel_size  # Dilation does nothing along an axis with one tap.


def _guide_width(definition: PredictingConvolution, predictor: Checkpoint, expected: int | None) -> int:
    """The channels that a stored predictor reads. NNX has built its own, for `expected` channels."""
    shape = predictor.shape("weight")
    if _has_other_window(definition, shape):
        raise ValueError(
            f"state_dict[{predictor.prefix + 'weight'!r}] has a window of {shape[2:]}, but the layer's predictor has"
            f" the layer's, {definition.kernel_size}: {_RUN_APART}"
        )
    if len(shape) > 2 and expected not in (None, shape[1]):
        raise ValueError(
            f"state_dict[{predictor.prefix + 'weight'!r}] of shape {shape} reads {shape[1]} channels, but the layer's"
            f" predictor reads {expected}: build it with guide_features={shape[1]}, and call it with such a guide"
        )
    return expected or input_width(predictor, "weight")


def _predictor_places(checkpoint: Checkpoint) -> list[Checkpoint]:
    return [*map(checkpoint.child, _PREDICTOR_NAMES), *checkpoint.siblings("_offset")]


def _lookalikes(definition: PredictingConvolution, checkpoint: Checkpoint) -> list[Lookalike]:
    channels = input_width(checkpoint, f"{_kernel_stem(checkpoint)}weight") * definition.feature_group_count
    return offset_predictors(checkpoint, definition.kernel_size, channels)


def _described(lookalikes: list[Lookalike]) -> str:
    names = " or ".join(f"{found.name!r} of shape {found.shape}" for found in lookalikes)
    return f"By its name and shape, {names} predicts this layer's offsets"


def _how_to_load(definition: PredictingConvolution, lookalikes: list[Lookalike]) -> str:
    names = [found.name for found in lookalikes if found.is_alone and not _has_other_window(definition, found.shape)]
    if not names:
        return _RUN_APART
    rebuild = "" if definition.predict_offsets else "build the layer with predict_offsets=True and "
    return f"{rebuild}pass {' or '.join(f'predictor={name!r}' for name in names)}"


def _known_predictor(definition: PredictingConvolution, checkpoint: Checkpoint) -> Checkpoint:
    places = _predictor_places(checkpoint)
    found = [place for place in places if "weight" in place]
    if len(found) == 1:
        return found[0]
    if found:
        fix = f"Choose with {' or '.join(f'predictor={place.name!r}' for place in found)}"
    elif lookalikes := _lookalikes(definition, checkpoint):
        fix = f"{_described(lookalikes)}: {_how_to_load(definition, lookalikes)}"
    else:
        fix = (
            "If the module has a predictor under another name, pass that name as predictor. For a plain convolution's"
            " weights pass plain=True, and for torchvision's DeformConv2d build the layer with predict_offsets=False"
        )
    keys = [f"{place.prefix}weight" for place in found or places]
    raise ValueError(f"state_dict must have one of the predictor keys {keys}, got {len(found)}. {fix}")


def _named_predictor(checkpoint: Checkpoint, name: str) -> Checkpoint:
    stored = checkpoint.module(name.removesuffix(".weight"))
    if "weight" not in stored:
        raise ValueError(
            f"predictor must be the whole name of a convolution in state_dict, prefix included, got {name!r}. The"
            f" nearest names are {[key.removesuffix('.weight') for key in stored.nearest('weight', '.weight')]}"
        )
    return stored


def _read_predictor(
    definition: PredictingConvolution, checkpoint: Checkpoint, stored: Checkpoint, width: int | None
) -> Parameters:
    """`stored` is the one convolution that predicts the offsets and then the mask for the layer in `checkpoint`."""
    if stored.name == checkpoint.child(_UNDILATED_PREDICTOR).name and _is_dilated(definition):
        raise ValueError(
            f"state_dict[{stored.prefix + 'weight'!r}] is an undilated predictor's, but the layer would run it with"
            f" kernel_dilation={definition.kernel_dilation}: build the layer with predict_offsets=False, load the same"
            " keys into a second layer with kernel_dilation=1 and the predictor's padding, and pass its offsets:"
            " offset, mask = undilated.offsets(x); layer(x, offset=offset, mask=mask)"
        )
    channels = _guide_width(definition, stored, width)
    if stored.shape("weight")[:1] == (definition.offset_groups * definition.taps * definition.rank,):
        _refuse_separate_mask(definition, checkpoint, stored, channels)
    is_known = stored.name in [place.name for place in _predictor_places(checkpoint)]
    has_bias = is_known or "bias" in stored  # The known modules all have one, so there its absence is an error.
    shape = (*definition.kernel_size, channels, definition.predictor_features)
    parameters = read_affine(stored, "", shape, has_bias, bias_option="", sized_by="modulated and offset_groups")
    if definition.modulated and is_known:
        _check_sigmoid(definition, stored, 1, "a plain sigmoid", "with mask_activation=jax.nn.sigmoid")
    elif definition.modulated and definition.mask_activation is twice_sigmoid:
        # Any activation may be an unknown module's own. But the default was not chosen, and would double most masks.
        raise ValueError(
            f"state_dict[{stored.prefix + 'weight'!r}] predicts a mask, but the layer has the default activation:"
            " build it with the module's own, usually mask_activation=jax.nn.sigmoid, or else such as"
            " mask_activation=lambda logits: 2 * jax.nn.sigmoid(logits)"
        )
    return {"bias": jnp.zeros(shape[-1])} | parameters


def _read_separate_predictors(
    definition: PredictingConvolution, checkpoint: Checkpoint, width: int | None
) -> Parameters:
    """BiRefNet has one convolution for the offsets and one for the mask, and ALIKED only the first."""
    points = definition.offset_groups * definition.taps
    channels = _guide_width(definition, checkpoint.child("offset_conv"), width)

    def read(stem: str, features: int, if_missing: str = "") -> Parameters:
        shape, sized_by = (*definition.kernel_size, channels, features), "offset_groups"
        return read_affine(checkpoint, stem, shape, True, bias_option="", if_missing=if_missing, sized_by=sized_by)

    offsets = read("offset_conv.", points * definition.rank)
    if "modulator_conv.weight" not in checkpoint:
        _refuse_separate_mask(definition, checkpoint, checkpoint.child("offset_conv"), channels)
    if not definition.modulated:
        checkpoint.refuse("modulator_conv.weight", "build it with modulated=True and no offset_activation")
        if definition.offset_activation is None and definition.max_offset is None:
            raise ValueError(
                f"state_dict[{checkpoint.prefix + 'offset_conv.weight'!r}] predicts offsets that ALIKED clips, but the"
                f" layer does not bound them: {_ALIKED}. For a module that does not clip, pass"
                " offset_activation=lambda o: o"
            )
        return offsets
    logits = read("modulator_conv.", points, _ALIKED)
    _check_sigmoid(definition, checkpoint.child("modulator_conv"), 2, "2 * sigmoid", "without mask_activation")
    return {name: jnp.concatenate([offsets[name], logits[name]], axis=-1) for name in offsets}


def _refuse_separate_mask(
    definition: PredictingConvolution, checkpoint: Checkpoint, offsets: Checkpoint, channels: int
) -> None:
    """A module that predicts its mask apart from `offsets` would pass for one without a mask, and lose the mask."""
    shape = (definition.offset_groups * definition.taps, channels, *definition.kernel_size)
    # Inside the layer's own module, the shape is evidence enough.
    inside = [name for name, found in checkpoint.weight_shapes().items() if found == shape]
    own = (checkpoint.name, checkpoint.child("regular_conv").name, offsets.name)
    for name in inside + [found.name for found in mask_predictors(checkpoint, shape)]:
        if name not in own:
            raise ValueError(
                f"state_dict[{name + '.weight'!r}] has the shape of a mask predictor, which the layer would drop:"
                f" concatenate the weights of {offsets.name!r} and {name!r} along axis 0, and their biases, under a"
                " new name, and pass that name as predictor, for a layer with modulated=True and the module's"
                " mask_activation. If it is something else's weight, leave it out of state_dict"
            )


def _check_sigmoid(definition: PredictingConvolution, predictor: Checkpoint, scale: int, called: str, fix: str) -> None:
    """The mask activation must have the values of `scale * sigmoid`. A copy of a function is another object."""
    shape = _mask_shape(definition, batch=65)
    logits = np.linspace(-16, 16, math.prod(shape)).reshape(shape)
    values = _evaluated("mask_activation", definition.mask_activation, logits)
    if values.shape != shape or not np.allclose(values, scale / (1 + np.exp(-logits)), rtol=0, atol=1e-5):
        name = getattr(definition.mask_activation, "__name__", definition.mask_activation)
        raise ValueError(
            f"state_dict[{predictor.prefix + 'weight'!r}] predicts a mask for {called}, but the layer's activation is"
            f" {name}: build it {fix}"
        )
