import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from jax_deform import plot, sampling_positions

IMAGE = np.zeros((6, 8))
POINTS = np.array([[1.0, 2.0], [3.5, 7.0]])


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.subset
def test_points_are_drawn_x_first_in_a_colour_for_each_window(ax):
    positions = sampling_positions(jnp.full((6, 8, 1, 9, 2), 0.25, jnp.bfloat16), 3, IMAGE.shape)[2, 3:5]
    assert plot.sampling_points(IMAGE, positions, ax) is ax
    (dots,) = ax.collections
    expected = [(column + dx + 0.25, y + 0.25) for column in (3, 4) for y in (1, 2, 3) for dx in (-1, 0, 1)]
    np.testing.assert_array_equal(dots.get_offsets(), expected)
    colours = [set(map(tuple, window)) for window in dots.get_facecolors().reshape(2, 9, 4)]
    assert [len(colours[0]), len(colours[1]), len(colours[0] | colours[1])] == [1, 1, 2]


def test_the_view_grows_for_near_points_but_not_for_wild_ones(ax):
    plot.sampling_points(IMAGE, [[-2, 3], [1, 1e30], [np.nan, 0], [0, -np.inf]], ax)
    assert len(ax.collections[0].get_offsets()) == 2
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 11.5), (5.5, -2.5))


def test_no_points_leaves_the_image(ax):
    plot.sampling_points(IMAGE, np.zeros((0, 9, 2)), ax).figure.draw_without_rendering()
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 7.5), (5.5, -0.5))


@pytest.mark.parametrize(
    ("pixels", "drawn"),
    [
        (np.array([[[-3.0], [5.0]]]), [[-3, 5]]),
        (np.array([[[0, 51, 102]]], np.uint8), [[[0, 0.2, 0.4]]]),
        (jnp.array([[[0.25, 0.5, 0.75]]], jnp.bfloat16), [[[0.25, 0.5, 0.75]]]),
        (np.array([[[-2.0, 0.0, 2.0, 0.5]]]), [[[0, 0.5, 1, 0.5]]]),
    ],
    ids=["one channel", "bytes", "bfloat16", "normalised"],
)
def test_images_are_drawn_without_clipping(ax, pixels, drawn):
    plot.sampling_points(pixels, POINTS, ax)
    np.testing.assert_allclose(ax.images[0].get_array(), drawn)


def test_arrows_show_the_mean_offset_and_their_colour_the_mean_length(ax):
    offset = np.zeros((2, 3, 1, 2, 2))
    offset[0, 1] = [3, -4]
    offset[1, 2] = [[0, 2], [0, -2]]
    assert plot.offset_field(offset, ax) is ax
    (arrows,) = ax.collections
    drawn = np.stack([arrows.Y, arrows.X, arrows.V, arrows.U, arrows.get_array()], -1)
    np.testing.assert_array_equal(drawn[drawn[:, -1] > 0], [[0, 1, 3, -4, 5], [1, 2, 0, 0, 2]])
    assert ax.yaxis_inverted()
    assert (arrows.angles, arrows.scale_units, arrows.scale) == ("xy", "xy", 1)


def test_a_large_field_is_thinned_and_non_finite_offsets_get_no_arrow(ax):
    offset = np.ones((100, 40, 2))
    offset[0, 0], offset[4, 0] = np.nan, np.inf
    plot.offset_field(offset, ax).figure.draw_without_rendering()
    (arrows,) = ax.collections
    assert (arrows.N, np.sum(arrows.Umask)) == (25 * 10, 2)


def test_each_call_without_axes_gets_a_new_figure():
    pyplot.switch_backend("agg")
    figures = {plot.sampling_points(IMAGE, POINTS).figure, plot.offset_field(np.ones((2, 2, 2))).figure}
    pyplot.close("all")
    assert len(figures) == 2


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (plot.sampling_points, (np.zeros((1, 6, 8, 3)), POINTS), ValueError, r"image must .* \(1, 6, 8, 3\)"),
        (plot.sampling_points, (np.zeros((3, 6, 8)), POINTS), ValueError, "C = 1, 3 or 4"),
        (plot.sampling_points, (np.zeros((0, 8)), POINTS), ValueError, "image must have shape"),
        (plot.sampling_points, ("photo.png", POINTS), TypeError, "image must be an array"),
        (plot.sampling_points, (IMAGE, np.zeros((9, 3))), ValueError, r"positions must .* \(9, 3\)"),
        (plot.sampling_points, (IMAGE, POINTS * 1j), TypeError, "positions must be float"),
        (plot.sampling_points, (IMAGE, POINTS, [None]), TypeError, "ax must be one matplotlib Axes"),
        (plot.offset_field, (np.zeros((1, 6, 8, 1, 9, 2)),), ValueError, "Pick one image"),
        (plot.offset_field, (np.zeros((6, 8, 18)),), ValueError, r"offset must .* \(6, 8, 18\)"),
        (plot.offset_field, (np.zeros((0, 8, 2)),), ValueError, "no axis empty"),
    ],
)
def test_bad_arguments_are_named_before_a_figure_opens(function, arguments, error, message):
    figures = pyplot.get_fignums()
    with pytest.raises(error, match=message):
        function(*arguments)
    assert pyplot.get_fignums() == figures
