"""ncnn's DeformableConv2D on the CPU. It has no backward pass, no batch and no groups of either kind."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import ncnn
import numpy as np

from benchmarks.cases import Conv
from benchmarks.contender import Contender
from benchmarks.torch_peers import CONV_LAYOUTS


def supports(case: Conv) -> bool:
    return case.offset_groups == case.feature_groups == case.cpu_batch == 1


def deform_conv(case: Conv, inputs: Sequence[np.ndarray]) -> Contender:
    *images, kernel = (np.ascontiguousarray(a.transpose(axes)) for a, axes in zip(inputs, CONV_LAYOUTS, strict=True))
    feed = {name: ncnn.Mat(a.reshape(-1, *case.shape)).clone() for name, a in zip("xom", images, strict=True)}
    # The numbered options are the outputs, the kernel's side, the padding and the number of weights.
    options = f"0={case.features} 1={case.size} 4={case.size // 2} 6={kernel.size}"
    layers = [*(f"Input {name} 0 1 {name}" for name in feed), f"DeformableConv2D conv 3 1 x o m y {options}"]
    net = ncnn.Net()
    net.opt.use_vulkan_compute = net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.opt.openmp_blocktime = 0  # So that its threads do not spin into the next contender's turn.
    with tempfile.TemporaryDirectory() as folder:
        graph, weights = Path(folder, "graph"), Path(folder, "weights")
        graph.write_text("\n".join(["7767517", "4 4", *layers]))  # The format's mark; layers and arrays.
        weights.write_bytes(bytes(4) + kernel.tobytes())  # A zero tag means float32.
        if net.load_param(str(graph)) or net.load_model(str(weights)):
            raise SystemExit(f"ncnn could not load {case.name}")

    def forward(unpack: bool = False) -> ncnn.Mat:
        """ncnn interleaves the result's channels, and a next layer would read them so."""
        with net.create_extractor() as extractor:
            for name, array in feed.items():
                extractor.input(name, array)
            return extractor.extract("y", int(not unpack))[1]

    return Contender(forward, results=lambda: [np.moveaxis(np.array(forward(unpack=True)), 0, -1)[None]])
