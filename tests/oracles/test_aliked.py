"""`examples/aliked.py` against kornia's ALIKED, with random weights."""

import functools
import http.server
import threading

import kornia.feature
import numpy as np
import pytest
import torch
from layers.harness import highest_precision  # noqa: F401
from matplotlib.image import imread
from skimage.data import stereo_motorcycle
from support.checks import assert_close

pytestmark = pytest.mark.oracle

SHAPE = 45, 70  # Neither is a multiple of the coarsest stride.


@pytest.fixture(scope="module")
def example(load_example):
    return load_example("aliked")


def random_network(name, count):
    """Its offsets are large enough to be clipped, and its batch norms are not the identity."""
    torch.manual_seed(0)
    network = kornia.feature.ALIKED(name, max_num_keypoints=count, detection_threshold=0).eval()
    for key, weight in network.state_dict().items():
        if ".bn" in key and key.endswith(("weight", "running_var")):
            weight.uniform_(0.5, 1.5)
        elif weight.is_floating_point():
            deviation = 0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5
            weight.normal_(0, deviation * (8 if "offset_conv" in key else 1))
    return network


@pytest.mark.parametrize(("name", "count"), [("aliked-t16", 20), ("aliked-n32", 1000)])
def test_keypoints_and_descriptors_are_kornias(example, name, count):
    """The second case asks for more keypoints than the image has."""
    network, image = random_network(name, count), np.random.default_rng(0).random((*SHAPE, 3), np.float32)
    with torch.no_grad():
        (expected,) = network(torch.tensor(image).permute(2, 0, 1)[None])
    assert 20 <= len(expected.keypoints) < 1000
    assert (expected.keypoints - expected.keypoints.round()).abs().max() > 0.1, "the scores are too flat to test"
    actual = example.extract(example.from_checkpoint(network.state_dict()), image, count)
    assert_close(actual.positions, expected.keypoints.flip(-1).numpy())
    assert_close(actual.descriptors, expected.descriptors.numpy(), 1e-3)


def test_matches_are_mutual_and_scored_at_the_left_keypoints_nearest_pixel(example):
    left = example.Keypoints(np.array([[0, 3.6], [1, 2], [1, 4], [0, 0]]), np.diag([1, 1, 1, 0]) + 0.1)
    right = example.Keypoints(np.array([[4, 0], [0, 1.1], [1, 1]]), np.eye(4)[[2, 0, 1]])
    disparity = np.array([[9, 9, 9, 9, 2], [9, 9, np.inf, 9, 0]])
    assert_close(example.match_errors(*example.match(left, right), disparity), np.array([0.5, np.inf, 5]))


def test_the_script_downloads_its_weights_or_takes_a_file(example, tmp_path, monkeypatch):
    torch.save(random_network("aliked-t16", 20).state_dict(), tmp_path / "weights.pth")
    left = stereo_motorcycle()[0][200:, 300:][: SHAPE[0], : SHAPE[1]]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(example.main.__globals__, "stereo_motorcycle", lambda: (left, left, np.zeros(SHAPE)))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setitem(example.main.__globals__, "PUBLISHED", f"http://127.0.0.1:{server.server_port}/weights.pth")
        for weights in (None, tmp_path / "weights.pth"):
            assert example.main(weights, tmp_path / "matches.png", count=20) == (20, 20, 20)  # Each finds itself.
    assert imread(tmp_path / "matches.png").std() > 0


def test_another_networks_weights_are_refused(example):
    with pytest.raises(ValueError, match="not ALIKED's"):
        example.from_checkpoint({"conv1.weight": np.zeros(1)})
