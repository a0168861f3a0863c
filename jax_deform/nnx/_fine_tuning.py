"""Makes a trained NNX model deformable, and finds the parameters that this adds."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from jax_deform._core.arrays import FLOAT_DTYPES
from jax_deform._layers.options import DeformOptions
from jax_deform._layers.sublayers import ZEROS
from jax_deform.nnx._convolutions import DeformConv1D, DeformConv2D, DeformConv3D
from jax_deform.nnx._layer import Layer

Path = tuple[str | int, ...]

_LAYERS = {1: DeformConv1D, 2: DeformConv2D, 3: DeformConv3D}  # By rank.
_OPTIONS = (*(field.name for field in dataclasses.fields(DeformOptions)), "guide_features")


class _Place(NamedTuple):
    """One appearance of a module in a model."""

    path: Path
    module: Any
    ancestors: tuple[nnx.Pytree, ...]  # From the model to the module's parent.
    attribute: str  # The parent's attribute that is the module, or a container that holds it.


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _places(parent: nnx.Pytree, path: Path = (), ancestors: tuple[nnx.Pytree, ...] = ()) -> Iterator[_Place]:
    """Every appearance of every module. `nnx.iter_modules` lists a shared module only once."""
    ancestors += (parent,)
    for attribute, value in vars(parent).items():
        for keys, child in jax.tree.leaves_with_path(value, is_leaf=_is_node):
            if isinstance(child, nnx.Pytree) and not any(child is ancestor for ancestor in ancestors):
                own_path = (*path, int(attribute) if isinstance(parent, nnx.List) else attribute, *map(_name, keys))
                yield _Place(own_path, child, ancestors, attribute)
                yield from _places(child, own_path, ancestors)


def _name(key: Any) -> str | int:
    """What NNX calls one step of a path into a list, a dict or another of JAX's containers."""
    return key.idx if hasattr(key, "idx") else key.name if hasattr(key, "name") else key.key


def _check_model(model: Any) -> None:
    if not isinstance(model, nnx.Pytree):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")


def make_deformable(
    model: nnx.Module, where: Callable[[Path, nnx.Conv], bool] | None = None, **options: Any
) -> list[Path]:
    """Replaces a model's convolutions by deformable ones, in place. Under default options its results do not change.

    Each new layer keeps the parameters, settings and metadata of its `nnx.Conv`, and gains a predictor that starts at
    zero. A convolution that appears twice stays one layer. A second call changes nothing.

    If a chosen convolution cannot be replaced, this raises and changes nothing. Such are a subclass of `nnx.Conv`,
    stacked parameters, a convolution inside `nnx.WeightNorm` or `nnx.SpectralNorm`, and a setting that the deformable
    layers refuse.

    Args:
        model: The module whose convolutions to replace. Build its optimiser afterwards.
        where: Takes a convolution's path, such as `("stages", 2, "conv1")`, and the `nnx.Conv`, and says whether to
            replace it. None replaces every convolution that has more than one tap.
        options: Keywords that `DeformConv2D` adds to those of `nnx.Conv`, such as `offset_groups`.

    Returns:
        The paths of the layers that were replaced.

    Examples:
        >>> from flax import nnx
        >>> from jax_deform.nnx import make_deformable
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.relu, nnx.Conv(8, 2, (1, 1), rngs=rngs))
        >>> make_deformable(model)
        [('layers', 0)]
    """
    _check_model(model)
    if isinstance(model, nnx.Conv):
        raise TypeError("model is itself a convolution, which cannot change in place: pass nnx.Sequential(model)")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a path and an nnx.Conv, or None, got {where!r}")
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise TypeError(f"make_deformable() takes the options {', '.join(_OPTIONS)}, got {', '.join(unknown)}")
    places = [
        place
        for place in _places(model)
        if isinstance(place.module, nnx.Conv) and not any(isinstance(each, Layer) for each in place.ancestors)
    ]
    chosen = {id(place.module) for place in places if (where or _has_several_taps)(place.path, place.module)}
    places = [place for place in places if id(place.module) in chosen]

    layers: dict[int, Layer] = {}  # By the id of the convolution that each replaces.
    for place in places:
        try:
            layers[id(place.module)] = _deformable(place, options)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"the convolution at {place.path} cannot be made deformable: {error}. To leave it as it is, pass a"
                " `where` that is False for it"
            ) from None
    for place in places:
        parent = place.ancestors[-1]
        setattr(parent, place.attribute, _swapped(getattr(parent, place.attribute), layers))
    return [place.path for place in places]


def _swapped(value: Any, layers: dict[int, Layer]) -> Any:
    """`value` with the new layers in it. Dicts and lists change in place, since JAX would sort a dict's keys."""

    def swap(item: Any) -> Any:
        if isinstance(item, dict | list):
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                item[key] = _swapped(item[key], layers)
        return layers.get(id(item), item)

    return jax.tree.map(swap, value, is_leaf=lambda item: _is_node(item) or isinstance(item, dict | list))


def _has_several_taps(path: Path, conv: nnx.Conv) -> bool:
    return math.prod(conv.kernel_size) > 1


def _deformable(place: _Place, options: dict[str, Any]) -> Layer:
    conv = place.module
    if type(conv) is not nnx.Conv:
        raise TypeError(f"it is a {type(conv).__name__}, and what that subclass of nnx.Conv adds would be lost")
    for wrapper in place.ancestors:
        if isinstance(wrapper, nnx.WeightNorm | nnx.SpectralNorm):
            raise ValueError(f"it is inside a {type(wrapper).__name__}, which would normalise the predictor too")
    if (rank := len(conv.kernel_size)) not in _LAYERS:
        raise ValueError(f"it has {rank} spatial axes, and deformable layers have 1, 2 or 3")
    if conv.kernel.shape[: -rank - 2]:
        raise ValueError(f"its parameters are stacked, with a kernel of shape {conv.kernel.shape}")
    if conv.kernel.dtype not in FLOAT_DTYPES:
        raise TypeError(f"its kernel is {conv.kernel.dtype}, and deformable layers take only real floats")
    fields = {field.name for field in dataclasses.fields(_LAYERS[rank])} - set(_OPTIONS)
    settings = {name: getattr(conv, name) for name in fields}
    # The initial kernel and bias are dropped, so their initialisers and keys do not matter.
    layer = _LAYERS[rank](**settings, **options, kernel_init=ZEROS, rngs=nnx.Rngs(0))
    for name, value in vars(conv).items():  # The very parameters, and any attribute that the user has added.
        if name not in (*fields, "kernel_shape") and not name.startswith("_pytree__"):
            setattr(layer, name, value)
    return layer


@dataclasses.dataclass(frozen=True)
class _ParametersUnder:
    """A filter that `jit` can compare and hash. It goes by paths, because transformations copy the variables."""

    prefixes: frozenset[Path]

    def __call__(self, path: Path, variable: Any) -> bool:
        # `nnx.Optimizer` hands Optax bare arrays in place of the parameters, and a label function must match those.
        is_other_state = isinstance(variable, nnx.Variable) and not isinstance(variable, nnx.Param)
        return not is_other_state and any(path[:length] in self.prefixes for length in range(len(path)))


def predictor_filter(model: nnx.Module) -> Callable[[Path, Any], bool]:
    """An NNX filter for the parameters that only predict where, and how strongly, this library's layers read.

    People train those at a lower rate than the rest. They are found by the types of the layers, so a module of yours
    that has a `predictor` is not affected. The filter is for this model, and for copies of it.

    Args:
        model: A layer of this library, or any module that holds such layers.

    Returns:
        A function of a path and a variable, which `nnx.state`, `nnx.split`, `nnx.DiffState` and `nnx.Optimizer` take.

    Examples:
        >>> from flax import nnx
        >>> from jax_deform.nnx import DeformConv2D, predictor_filter
        >>> model = nnx.Sequential(DeformConv2D(3, 8, 3, rngs=nnx.Rngs(0)))
        >>> [path for path, _ in nnx.to_flat_state(nnx.state(model, predictor_filter(model)))]
        [('layers', 0, 'predictor', 'bias'), ('layers', 0, 'predictor', 'kernel')]
    """
    _check_model(model)
    modules = [((), model), *((place.path, place.module) for place in _places(model))]
    return _ParametersUnder(
        frozenset(
            (*path, name)
            for path, layer in modules
            if isinstance(layer, Layer)
            for name in layer._definition().predictor_names(layer._input_widths()[1])
        )
    )
