"""Descriptions of the layers' arguments, except this library's options, which `options` describes."""

from typing import NamedTuple

CONSTRUCTORS = """
in_features: The number of input channels.
guide_features: The channels of the `guide` that calls will give. None means `in_features`.
out_features: The number of output channels.
features: The number of output channels.
kernel_size: The window's size: an int for every spatial axis, or one for each. Its taps number `K`.
strides: The step from one window to the next: an int, or one per spatial axis.
padding: "SAME", "SAME_LOWER", "VALID", an int, or per axis an int or a (low, high) pair. "CIRCULAR" and "REFLECT" also
    wrap or mirror what moved taps read. In 1-D, "CAUSAL" also keeps every tap from reading the future.
input_dilation: Must be 1. To upsample, use a transposed layer.
kernel_dilation: The step from one tap to the next: an int, or one per spatial axis.
feature_group_count: Splits the input and output channels into this many separate convolutions.
use_bias: Whether to add a bias, with one number for each output channel.
mask: A fixed array of the kernel's shape that multiplies the weights, or None. It is not the `mask` of a call.
dtype: Of the computation; None infers it from the input and the parameters. Coordinates use at least float32.
param_dtype: Of the parameters.
precision: Of the matrix products, as in `jax.lax`. "highest" keeps a GPU from using TF32, and a CPU from rounding
    samples of bfloat16 data.
kernel_init: Initialises the kernel, `(*kernel_size, input channels / feature_group_count, output channels)`.
bias_init: Initialises the bias.
conv_general_dilated: Must keep its default. It is here to match the plain layer's signature.
conv_general_dilated_cls: Must be None. It is here to match the plain layer's signature.
promote_dtype: Casts the input, the kernel and the bias to `dtype`, as in the plain layer.
preferred_element_type: The dtype of the convolution's result before the bias is added; None is that of its inputs.
transpose_kernel: If True the kernel is that of the convolution being transposed: it is not flipped, and its two channel
    axes are swapped.
rngs: The `nnx.Rngs` that initialise the parameters.
kernel_metadata: Keywords for the kernel's `nnx.Param`, such as its sharding.
bias_metadata: Keywords for the bias's `nnx.Param`.
parent: The enclosing module, which Linen sets.
name: The module's name in the tree of parameters; by default it comes from the class.
"""

HAIKU_CONSTRUCTORS = """
output_channels: The number of output channels.
kernel_shape: The window's size: an int for every spatial axis, or one for each. Its taps number `K`.
stride: The step from one window to the next: an int, or one per spatial axis.
rate: The step from one tap to the next: an int, or one per spatial axis.
output_shape: The output's spatial sizes, with "SAME" or "VALID" padding. None infers them.
padding: "SAME", "SAME_LOWER", "VALID", one (low, high) pair or one per axis, or functions from `hk.pad`.
    "CIRCULAR" and "REFLECT" also wrap or mirror what moved taps read. `hk.pad.causal`, or "CAUSAL" in 1-D, also
    keeps every tap from reading the future.
with_bias: Whether to add a bias, with one number for each output channel.
w_init: Initialises `w`, `(*kernel_shape, input channels / feature_group_count, output channels)`. None gives
    Haiku's truncated normal.
b_init: Initialises `b`. None gives zeros.
data_format: The layout of `x`, `guide`, `depth` and the result: channels last, as in "NHWC", or first, as in
    "NCHW". Shapes are given here with channels last.
"""

CALLS = """
x: `(*batch, *in, C)`: the input.
depth: `(*batch, H, W, 1)`: each pixel's depth.
out_sharding: A sharding or `PartitionSpec` for the result, on an explicit mesh.
guide: `(*batch, *in, any channels)`: features to predict the offsets from, in place of `x`.
offset: `(*batch, *grid, G, K, n)`: offsets to use as they are, in place of predicted ones, in pixels and array-axis
    order. `grid` is the output's spatial shape, or the input's in a transposed layer.
mask: `(*batch, *grid, G, K)`: multiplies each tap as it is. It needs `offset`; an `offset` without it has no mask.
flow: `(*batch, *out, n)`, or `(*batch, *out, G, n)` with one for each group: a motion that is added to every tap's
    predicted offset, after any `max_offset`. It is in pixels of `x` and array-axis order, and always channels last.
precision: Of the matrix products, as in `jax.lax`.
"""


class Family(NamedTuple):
    """What related layers share in their docstrings, in every framework."""

    example: str  # The NNX layer whose docstring has the family's example.
    constructor: str = ""  # Overrides the descriptions of the constructor's arguments.
    call: str = ""  # Overrides `CALLS`.


CONVOLUTION = Family(example="DeformConv2D")

TRANSPOSED = Family(
    example="DeformConvTranspose2D",
    constructor="""
strides: How many times larger the output is on each axis: an int, or one per spatial axis. None means 1.
stride: How many times larger the output is on each axis: an int, or one per spatial axis.
padding: "SAME", "VALID", or explicit padding, as in the plain transposed layer.
kernel_init: Initialises the kernel, `(*kernel_size, input channels, output channels)` without `transpose_kernel`.
w_init: Initialises `w`, `(*kernel_shape, output channels, input channels)`. None gives Haiku's truncated normal.
offset_groups: `G`, the number of groups of output channels with offsets of their own. It divides the output channels.
boundary: Where a write outside the output goes. "zeros" drops it; "edge", "wrap", "reflect" and "symmetric" bring it
    back inside. One string, or one per axis.
reproducible: Whether the kernels' result and gradients on CUDA must have the same bits on every run.
""",
)

DEPTH = Family(
    example="DepthDeformConv2D",
    constructor='padding: "SAME", "SAME_LOWER", "VALID", or explicit padding, as in the plain layer.',
)

PANORAMA = Family(
    example="EquiConv2D",
    constructor="""
kernel_size: An int or `(kh, kw)`, with `kw < W / 2`.
kernel_shape: An int or `(kh, kw)`, with `kw < W / 2`.
padding: Must be "SAME".
kernel_dilation: Must be 1.
rate: Must be 1.
""",
    call="""
x: `(*batch, H, W, C)`: an equirectangular panorama.
""",
)

DCN = Family(example="DCNv3", call="x: `(*batch, H, W, C)`: the input.")

ATTENTION = Family(
    example="MultiScaleDeformAttention",
    call="""
query: `(*batch, Q, C)`, with any position embedding already added.
value: `(*batch, sum of H * W, C)`: the levels' pixels end to end.
reference: `(*batch, Q, L or 1, 2 or 4)`: points (x, y) or boxes (cx, cy, w, h), where [0, 1] spans a level.
spatial_shapes: The static `(H, W)` of each of the `L` levels.
mask: `(*batch, sum of H * W)`: booleans or integers, True where `value` is valid. A padding mask must be inverted.
""",
)

_BOXES = """
x: `(*batch, H, W, C)`: the feature map.
boxes: `(*batch, R, 4)`: each image's `R` boxes, as (x1, y1, x2, y2) in image pixels.
"""

PS_ROI_POOL = Family(example="DeformPSRoIPool", call=_BOXES)

ROI_ALIGN = Family(
    example="DeformRoIAlign",
    call=_BOXES
    + """
x: `(*batch, H, W, C)`: the feature map. If `spatial_scale` is a sequence, a list of as many such maps.
level: `(*batch, R)` integers: the index in `x` of each box's map. None chooses by the box's area, as in
    `jax_deform.deform_roi_align`.
""",
)
