import numpy as np
import pytest
from matplotlib.image import imread


@pytest.mark.network
def test_pretrained_resnet_keeps_its_logits_and_trains(load_example):
    plain, deformable, losses = load_example("deformable_resnet").main()
    suit, bow_tie, military_uniform = 834, 457, 652
    assert plain.argmax() in (suit, bow_tie, military_uniform)
    np.testing.assert_allclose(deformable, plain, atol=1e-4, rtol=0)
    assert losses[-1] < losses[0] / 10


@pytest.mark.network
def test_pretrained_resnet_gives_the_same_classes_in_onnxruntime(load_example, tmp_path):
    import onnxruntime

    example, path = load_example("deformable_resnet"), tmp_path / "resnet.onnx"
    weights = example.load_file(example.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = example.plain_resnet(weights)
    assert len(example.make_deformable(model, example.is_late_3x3)) == 12
    model.layer2[0].conv1.predictor.bias[...] += 0.3  # So that some taps move.
    example.write_onnx(model, path)
    images = np.concatenate([example.portrait(), example.portrait(0.5)])
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    expected = example.classify(model, images)
    np.testing.assert_array_equal(logits.argmax(-1), expected.argmax(-1))
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.training
def test_a_deformable_layer_colours_a_real_stereo_view_better_than_plain_ones(load_example, tmp_path):
    results = load_example("stereo_colour").main(["--steps", "400", "--picture", str(tmp_path / "stereo.png")])
    deformable = results["deformable 3×3"]
    assert deformable.psnr > max(results["plain 3×3"].psnr, results["plain 1×21"].psnr) + 1.5
    assert deformable.disparity_error < 1
    assert imread(tmp_path / "stereo.png").std() > 0


def test_panorama_windows_keep_their_shape_on_the_sphere(load_example, tmp_path):
    example = load_example("panorama_grid")
    y, x = np.moveaxis(example.window_points().astype(np.float64), -1, 0)
    latitude, longitude = np.pi * (y / example.HEIGHT - 0.5), 2 * np.pi * x / example.WIDTH
    on_sphere = np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    chords = np.linalg.norm(on_sphere[..., None] - on_sphere[..., None, :], axis=0)
    np.testing.assert_allclose(chords, np.broadcast_to(chords[0], chords.shape), atol=1e-5)
    assert ((x.min(1) < 5) & (x.max(1) > example.WIDTH - 5)).any(), "no window crosses the seam"
    example.main(tmp_path / "grid.png")
    assert imread(tmp_path / "grid.png").std() > 0


@pytest.mark.training
def test_detection_head_classifies_and_corrects_unseen_boxes(load_example):
    scores = load_example("detection_head").main()
    assert scores.accuracy > 0.95
    assert scores.corrected_overlap > scores.proposal_overlap + 0.1
