"""The options that this library adds to layers, as users write them. Each is declared here, once.

A layer of any framework is a dataclass that inherits one of these classes, and so has its fields as constructor
arguments and attributes. To add an option, add a field, describe it under "Args:", and check it in the constructor of
the layer's `Definition`. These classes have no methods, because every layer would inherit them.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import jax

from jax_deform._core.arguments import IntOrInts
from jax_deform._core.geometry import Boundary

Activation = Callable[[jax.Array], jax.Array]


def twice_sigmoid(logits: jax.Array) -> jax.Array:
    """The default mask activation. It is 1 at 0, so a fresh layer leaves every tap's weight as it is."""
    return 2 * jax.nn.sigmoid(logits)


@dataclass(kw_only=True, eq=False, repr=False)
class CommonOptions:
    """The options of every layer.

    Args:
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the kernels' CUDA gradients must have the same bits on every run. The CPU's always do.
    """

    implementation: str | None = None
    reproducible: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class PredictorOptions(CommonOptions):
    """The options of the convolutions that predict their offsets.

    Args:
        offset_groups: `G`, the number of groups of input channels with offsets of their own. It divides the input
            channels.
        modulated: Whether to predict a mask as well, with one weight for each group and tap.
        max_offset: Bounds a predicted offset `o`, in pixels, as `max_offset * tanh(o / max_offset)`. None leaves it
            free.
        offset_activation: In place of `max_offset`, a function of the predicted `(*batch, *grid, G, K, n)` offsets that
            keeps their shape.
        mask_activation: From logits to the mask. The default, `2 * sigmoid`, starts at 1; most PyTorch weights need
            `jax.nn.sigmoid`.
        predict_offsets: If False there is no predictor, and every call must give `offset`.
    """

    offset_groups: int = 1
    modulated: bool = True
    max_offset: float | None = None
    offset_activation: Activation | None = None
    mask_activation: Activation = twice_sigmoid
    predict_offsets: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class DeformOptions(PredictorOptions):
    """The options of the deformable and transposed convolutions.

    Args:
        boundary: What lies outside the input: "zeros", "edge", "wrap", "reflect" or "symmetric"; one string, or one per
            axis. "CIRCULAR" and "REFLECT" padding imply theirs.
    """

    boundary: Boundary = "zeros"


@dataclass(kw_only=True, eq=False, repr=False)
class DepthOptions(PredictorOptions):
    """The options of the depth-aware convolution.

    Args:
        alpha: A tap is weighted by `exp(-alpha * |its difference in depth|)`.
        gated: Whether a tap's difference in depth also scales its offset, as in `jax_deform.depth_deform_conv`.
    """

    alpha: float = 1.0
    gated: bool = False


@dataclass(eq=False, repr=False)
class DCNOptions(CommonOptions):
    """The options of DCNv3 and DCNv4.

    Args:
        features: The number of output channels, which `groups` divides. In NNX the input has as many.
        kernel_size: The grid of points: an int or `(kh, kw)`.
        kernel_dilation: The spacing of the grid, in pixels: an int, or one per axis. The depthwise convolution is not
            dilated.
        groups: The number of channel groups, each with points of its own.
        offset_scale: Scales the offsets, and the grid about its centre.
        dw_kernel_size: The size of the depthwise convolution that feeds the predictors of offsets and weights: an int
            or a pair. None means `kernel_size`.
        center_feature_scale: Whether a learnt gate blends each group's sum with the projected input at the window's
            centre.
        remove_center: Whether to leave out the grid's middle point, so that a 3×3 grid has 8. It needs an odd
            `kernel_size`.
    """

    features: int
    kernel_size: IntOrInts = 3
    _: KW_ONLY
    kernel_dilation: IntOrInts = 1
    groups: int = 4
    offset_scale: float = 1.0
    dw_kernel_size: IntOrInts | None = None
    center_feature_scale: bool = False
    remove_center: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class DCNv4Options(DCNOptions):
    """The options of DCNv4.

    Args:
        dw_kernel_size: The size of a depthwise convolution that feeds the predictor of offsets and weights: an int or a
            pair. None means that there is none.
        output_bias: Whether the last projection has a bias.
        project: If False there is no projection before or after the sum, so the input must have `features` channels:
            the published `without_pointwise`.
    """

    output_bias: bool = True
    project: bool = True


@dataclass(eq=False, repr=False)
class AttentionOptions(CommonOptions):
    """The options of multi-scale deformable attention.

    Args:
        features: The width of the result. In NNX the queries and the values have the same width.
        num_heads: The number of heads, which divides `value_features`.
        num_levels: `L`, the number of maps in the feature pyramid.
        num_points: `P`, a head's points on a level: an int, or one for each level.
        value_features: The width between `value_proj` and `output_proj`. None means `features`.
        offset_scale: With boxes as `reference`, a point lies at `(cx, cy) + offset * (w, h) * offset_scale / P`.
        method: "linear", or RT-DETRv2's "discrete", which reads one pixel and gives the offsets no gradient.
        project: If False there is neither projection, as in D-FINE. The values must then have `features` channels, and
            `value_features` must be None.
    """

    features: int = 256
    _: KW_ONLY
    num_heads: int = 8
    num_levels: int = 4
    num_points: IntOrInts = 4
    value_features: int | None = None
    offset_scale: float = 0.5
    method: str = "linear"
    project: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class PoolingOptions(CommonOptions):
    """The options of both region pooling layers.

    Args:
        output_size: The bins of each box: an int or `(Ph, Pw)`.
        spatial_scale: Pixels of the input per image pixel, such as 1 / 16 for a feature map of stride 16.
        offset_scale: The share of the box's height or width by which a predicted offset of 1 moves a bin.
        hidden_features: The width of the hidden layers that predict offsets and the mask.
        modulated: Whether to scale each bin by a predicted sigmoid, which starts at 0.5.
    """

    output_size: IntOrInts
    spatial_scale: float = 1.0
    offset_scale: float = 0.1
    hidden_features: int = 1024
    modulated: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class PSRoIOptions(PoolingOptions):
    """The options of position-sensitive pooling.

    Args:
        group_size: The side of the grid of positions that have channels of their own, so the input has
            `D * group_size**2`. R-FCN sets it to `output_size`; 1 pools every channel everywhere.
        samples_per_bin: The number of samples along each axis of a bin.
    """

    group_size: int
    samples_per_bin: int = 4


@dataclass(kw_only=True, eq=False, repr=False)
class RoIAlignOptions(PoolingOptions):
    """The options of RoIAlign.

    Args:
        spatial_scale: Pixels of the input per image pixel, such as 1 / 16 for a feature map of stride 16. To pool from
            a feature pyramid, a sequence with a number for each map.
        sampling_ratio: The number of samples along each axis of a bin; 0 or -1 adapts to each box.
        aligned: If False, as by torchvision's default, boxes are not moved by half a pixel and span at least one.
    """

    spatial_scale: float | Sequence[float] = 1.0  # type: ignore[assignment]
    sampling_ratio: int = 2
    aligned: bool = True
