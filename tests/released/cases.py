"""The layers whose checkpoints each release stores. A released version's cases must never change."""

import dataclasses
import functools
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jax_deform.haiku
import jax_deform.linen
import jax_deform.nnx

_HAIKU_NAMES = {
    "features": "output_channels",
    "kernel_size": "kernel_shape",
    "strides": "stride",
    "kernel_dilation": "rate",
    "use_bias": "with_bias",
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`inputs` and `keywords` are the shapes of the call's arrays. `flax` and `haiku` are options of theirs alone."""

    layer: str
    inputs: tuple[tuple[int, ...], ...]
    options: dict[str, Any]
    keywords: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    flax: dict[str, Any] = dataclasses.field(default_factory=dict)
    haiku: dict[str, Any] = dataclasses.field(default_factory=dict)

    def call(self, module, arrays):
        levels = [((3, 4), (2, 2))] if self.layer == "MultiScaleDeformAttention" else []
        inputs = [arrays[str(index)] for index in range(len(self.inputs))]
        if isinstance(self.options.get("spatial_scale"), tuple):
            inputs[0] = [inputs[0][:, ::2, ::2], inputs[0]]
        return module(*inputs, *levels, **{name: arrays[name] for name in self.keywords})

    def nnx_layer(self):
        options = self.options | self.flax
        if "Conv" in self.layer:
            options["out_features"] = options.pop("features")
        if "features" not in options:
            options["in_features"] = self.inputs[0][-1]
        if "guide" in self.keywords:
            options["guide_features"] = self.keywords["guide"][-1]
        return getattr(jax_deform.nnx, self.layer)(**options, rngs=nnx.Rngs(0))

    def linen_layer(self):
        return getattr(jax_deform.linen, self.layer)(**self.options, **self.flax)

    def haiku_layer(self):
        names = _HAIKU_NAMES if "Conv" in self.layer else {}
        options = {names.get(name, name): value for name, value in self.options.items()}
        return getattr(jax_deform.haiku, self.layer)(**options, **self.haiku)

    def models(self):
        """For each framework, `init(arrays)`, which gives all its stored state, and `apply(state, arrays)`.

        Linen's and Haiku's layers are children that the framework names.
        """
        case, key = self, functools.partial(jax.random.key, 0)

        class Parent(linen.Module):
            @linen.compact
            def __call__(self, arrays):
                return case.call(case.linen_layer(), arrays)

        def apply_nnx(stored, arrays):
            graph, state = nnx.split(self.nnx_layer())
            nnx.replace_by_pure_dict(state, stored)
            return self.call(nnx.merge(graph, state), arrays)

        model = hk.transform(lambda arrays: self.call(self.haiku_layer(), arrays))
        return {
            "nnx": (lambda arrays: nnx.to_pure_dict(nnx.state(self.nnx_layer())), apply_nnx),
            "linen": (lambda arrays: Parent().init(key(), arrays), Parent().apply),
            "haiku": (lambda arrays: model.init(key(), arrays), lambda state, arrays: model.apply(state, None, arrays)),
        }


_ROW, _IMAGE, _VOLUME, _BOXES = (1, 6, 2), (1, 4, 4, 4), (1, 2, 3, 3, 2), (1, 2, 4)
# A JAX array, because 0.1.0 left a NumPy mask out of the state of an NNX layer that was built while tracing.
_MASK = jnp.asarray(np.arange(12.0).reshape(3, 2, 2) % 3)
_QUERY, _VALUE, _POINTS, _REGIONS = (1, 3, 4), (1, 16, 4), (1, 3, 2, 2), (1, 3, 1, 4)
_CONV = {"features": 2, "kernel_size": 3}
_DCN = {"features": 4, "groups": 2}
_ATTENTION = {"features": 4, "num_heads": 2, "num_levels": 2, "num_points": 3}
_POOLING = {"output_size": (2, 3), "hidden_features": 3, "spatial_scale": 0.5}

_CASES_0_1_0 = {
    "1d": Case("DeformConv1D", (_ROW,), _CONV),
    "1d causal": Case("DeformConv1D", (_ROW,), _CONV | {"padding": "CAUSAL", "kernel_dilation": 2, "max_offset": 0.5}),
    "1d guided": Case("DeformConv1D", (_ROW,), _CONV | {"padding": "CIRCULAR"}, {"guide": (1, 6, 3)}),
    "1d masked": Case("DeformConv1D", (_ROW,), _CONV | {"mask": _MASK}),
    "1d bare": Case(
        "DeformConv1D", (_ROW,), _CONV | {"predict_offsets": False, "use_bias": False}, {"offset": (1, 6, 1, 3, 1)}
    ),
    "2d": Case(
        "DeformConv2D",
        (_IMAGE,),
        _CONV | {"kernel_size": (3, 2), "strides": (2, 1), "offset_groups": 2, "feature_group_count": 2},
        haiku={"data_format": "NCHW"},
    ),
    "3d": Case("DeformConv3D", (_VOLUME,), _CONV | {"kernel_size": (2, 1, 2), "modulated": False, "boundary": "edge"}),
    "transposed 1d": Case(
        "DeformConvTranspose1D",
        (_ROW,),
        _CONV | {"features": 3, "strides": 2},
        flax={"transpose_kernel": True},
        haiku={"output_shape": 11},
    ),
    "transposed 2d": Case("DeformConvTranspose2D", (_IMAGE,), _CONV | {"kernel_size": (3, 2), "offset_groups": 2}),
    "transposed 3d": Case("DeformConvTranspose3D", (_VOLUME,), _CONV | {"kernel_size": (2, 1, 2), "padding": "VALID"}),
    "depth": Case("DepthDeformConv2D", (_IMAGE, (1, 4, 4, 1)), _CONV | {"alpha": 0.7, "gated": True}),
    "panorama": Case("EquiConv2D", ((1, 4, 8, 2),), _CONV),
    "v3": Case("DCNv3", (_IMAGE,), _DCN),
    "v3 gated": Case(
        "DCNv3",
        (_IMAGE,),
        _DCN | {"dw_kernel_size": (1, 3), "center_feature_scale": True, "remove_center": True, "offset_scale": 1.5},
    ),
    "v4": Case("DCNv4", (_IMAGE,), _DCN),
    "v4 gated": Case(
        "DCNv4",
        (_IMAGE,),
        _DCN | {"kernel_size": (3, 2), "dw_kernel_size": 3, "center_feature_scale": True, "output_bias": False},
    ),
    "attention": Case("MultiScaleDeformAttention", (_QUERY, _VALUE, _POINTS), _ATTENTION),
    "attention boxes": Case("MultiScaleDeformAttention", (_QUERY, _VALUE, _REGIONS), _ATTENTION),
    "psroi": Case("DeformPSRoIPool", (_IMAGE, _BOXES), _POOLING | {"group_size": 2}),
    "psroi modulated": Case("DeformPSRoIPool", (_IMAGE, _BOXES), _POOLING | {"group_size": 1, "modulated": True}),
    "roi": Case("DeformRoIAlign", (_IMAGE, _BOXES), _POOLING),
    "roi modulated": Case("DeformRoIAlign", (_IMAGE, _BOXES), _POOLING | {"modulated": True, "sampling_ratio": 1}),
}

_CASES_0_2_0 = {
    "1d activations": Case(
        "DeformConv1D",
        (_ROW,),
        _CONV | {"offset_activation": jnp.sin, "mask_activation": jax.nn.sigmoid, "boundary": "symmetric"},
    ),
    "1d reflected": Case("DeformConv1D", (_ROW,), _CONV | {"padding": "REFLECT", "kernel_dilation": 2}),
    "v3 dilated": Case("DCNv3", (_IMAGE,), _DCN | {"kernel_dilation": (2, 1), "offset_scale": 0.5}),
    "v4 unprojected": Case("DCNv4", (_IMAGE,), _DCN | {"project": False, "remove_center": True}),
    "attention narrow": Case(
        "MultiScaleDeformAttention",
        (_QUERY, _VALUE, _POINTS),
        _ATTENTION | {"value_features": 2, "method": "discrete"},
    ),
    "attention unprojected": Case(
        "MultiScaleDeformAttention",
        (_QUERY, _VALUE, _REGIONS),
        _ATTENTION | {"project": False, "num_points": (3, 2), "offset_scale": 0.8},
    ),
    "psroi sparse": Case(
        "DeformPSRoIPool", (_IMAGE, _BOXES), _POOLING | {"group_size": 1, "samples_per_bin": 2, "offset_scale": 0.3}
    ),
    "roi adaptive": Case("DeformRoIAlign", (_IMAGE, _BOXES), _POOLING | {"sampling_ratio": 0, "aligned": False}),
}

_CASES_0_3_0 = {
    "2d cropped": Case("DeformConv2D", ((2, 6, 6, 2),), _CONV | {"kernel_size": 2, "padding": ((-1, 1), (-1, 1))}),
}

_CASES_0_4_0 = {
    "2d flow": Case("DeformConv2D", (_IMAGE,), _CONV | {"max_offset": 0.5}, {"flow": (1, 4, 4, 2)}),
    "roi pyramid": Case("DeformRoIAlign", (_IMAGE, _BOXES), _POOLING | {"spatial_scale": (0.25, 0.5)}),
}

# By the version that stored them. A new layer or option adds a case to "unreleased", which a release then renames.
CASES: dict[str, dict[str, Case]] = {
    "0.1.0": _CASES_0_1_0,
    "0.2.0": _CASES_0_2_0,
    "0.3.0": _CASES_0_3_0,
    "0.4.0": _CASES_0_4_0,
    "unreleased": {},
}
