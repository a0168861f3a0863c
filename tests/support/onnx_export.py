"""Exports a function to ONNX, checks the model in full, and runs it in onnxruntime."""

import jax
import numpy as np
import onnx
import onnxruntime
from jax2onnx import to_onnx

DEFORM, GRID, ROI, EXACT = {"DeformConv"}, {"GridSample"}, {"RoiAlign"}, set()


def export(function, arrays, axes=(), **options):
    """`axes` has a string for each of the first arrays, such as "b, h, _", that names its dynamic leading axes."""
    inputs = []
    for number, array in enumerate(arrays):
        names = dict(enumerate(axes[number].split(", "))) if number < len(axes) else {}
        shape = [size if names.get(axis, "_") == "_" else names[axis] for axis, size in enumerate(array.shape)]
        inputs.append(jax.ShapeDtypeStruct(shape, array.dtype))
    return to_onnx(lambda *arrays: function(*arrays), inputs, **options)


class Exported:
    def __init__(self, function, arrays, axes=(), **options):
        self.function, self.model = function, export(function, arrays, axes, **options)
        onnx.checker.check_model(self.model, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(self.model.SerializeToString(), settings)

    @property
    def sampling_nodes(self):
        return {node.op_type for node in self.model.graph.node} & (DEFORM | GRID | ROI)

    def __call__(self, *arrays):
        (y,) = self._session.run(None, {i.name: a for i, a in zip(self._session.get_inputs(), arrays, strict=True)})
        return y

    def check(self, arrays, tolerance=1e-4):
        """Against JAX, within `tolerance` of the result's largest value."""
        actual, expected = self(*arrays), np.asarray(jax.jit(lambda *arrays: self.function(*arrays))(*arrays))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if tolerance == 0:
            np.testing.assert_array_equal(actual, expected)
        else:
            assert np.isfinite(expected).all()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)
