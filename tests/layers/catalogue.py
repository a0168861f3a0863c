"""A small instance of every layer, with options that differ on each axis."""

import numpy as np
from layers.harness import Layer, normal

LEVELS = ((3, 4), (2, 3))
BOXES = np.array([[[1.2, 0.4, 9.3, 7.6], [3, 2, 13, 11]], [[0, 1, 6, 9], [-2, 3.3, 4.6, 8]]], np.float32)

_SEQUENCE, _IMAGE, _VOLUME = normal(2, 7, 4), normal(2, 5, 6, 4), normal(2, 3, 4, 3, 2)
_REFERENCE = 0.5 + 0.2 * normal(2, 5, 2, 2)
_POOLING = {"output_size": (2, 3), "spatial_scale": 0.5, "offset_scale": 0.2, "hidden_features": 5}

LAYERS = {
    layer.name: layer
    for layer in (
        Layer("DeformConv1D", (_SEQUENCE,), {"features": 6, "kernel_size": 3, "kernel_dilation": 2}),
        Layer(
            "DeformConv2D",
            (_IMAGE,),
            {"features": 6, "kernel_size": (3, 2), "strides": (2, 1), "offset_groups": 2, "feature_group_count": 2},
        ),
        Layer("DeformConv3D", (_VOLUME,), {"features": 3, "kernel_size": (2, 1, 3), "modulated": False}),
        Layer("DeformConvTranspose1D", (_SEQUENCE,), {"features": 6, "kernel_size": 4, "strides": 2}),
        Layer(
            "DeformConvTranspose2D",
            (_IMAGE,),
            {"features": 6, "kernel_size": (3, 2), "strides": (2, 1), "offset_groups": 3},
        ),
        Layer("DeformConvTranspose3D", (_VOLUME,), {"features": 3, "kernel_size": (2, 1, 2), "padding": "VALID"}),
        Layer("DepthDeformConv2D", (_IMAGE, normal(2, 5, 6, 1)), {"features": 3, "kernel_size": 3, "alpha": 0.7}),
        Layer("EquiConv2D", (normal(2, 4, 8, 4),), {"features": 6, "kernel_size": 3, "strides": (1, 2)}),
        Layer(
            "DCNv3",
            (_IMAGE,),
            {"features": 4, "kernel_size": (3, 2), "groups": 2, "offset_scale": 1.5, "dw_kernel_size": 3}
            | {"center_feature_scale": True},
        ),
        Layer(
            "DCNv4",
            (_IMAGE,),
            {"features": 4, "groups": 2, "offset_scale": 0.5, "dw_kernel_size": (1, 3), "center_feature_scale": True},
        ),
        Layer(
            "MultiScaleDeformAttention",
            (normal(2, 5, 6), normal(2, 18, 6), _REFERENCE),
            {"features": 6, "num_heads": 3, "num_levels": 2, "num_points": 4},
            lambda module, query, value, reference, mask=None: module(query, value, reference, LEVELS, mask=mask),
        ),
        Layer("DeformPSRoIPool", (normal(2, 5, 6, 8), BOXES), _POOLING | {"group_size": 2, "modulated": True}),
        Layer("DeformRoIAlign", (_IMAGE, BOXES), _POOLING | {"modulated": True}),
    )
}
