"""ONNX Runtime's DeformConv on the CPU, which has no backward pass."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cases import Conv
from benchmarks.contender import Contender
from benchmarks.torch_peers import CONV_LAYOUTS


def deform_conv(case: Conv, inputs: Sequence[np.ndarray]) -> Contender:
    *images, kernel = (np.ascontiguousarray(a.transpose(axes)) for a, axes in zip(inputs, CONV_LAYOUTS, strict=True))
    feed = {name: a.reshape(len(a), -1, *case.shape) for name, a in zip(("x", "offset", "mask"), images, strict=True)}
    node = helper.make_node(
        "DeformConv",
        ["x", "kernel", "offset", "", "mask"],
        ["y"],
        pads=[case.size // 2] * 4,
        group=case.feature_groups,
        offset_group=case.offset_groups,
    )
    graph = helper.make_graph(
        [node],
        case.name,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in feed.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(kernel, "kernel")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    # Its threads still spin within a run, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Contender(
        forward=lambda: session.run(None, feed),
        results=lambda: [np.moveaxis(session.run(None, feed)[0], 1, -1)],
    )
