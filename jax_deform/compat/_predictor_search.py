"""Finds the convolutions that look like a layer's predictor, in modules whose names for it we do not know.

A guess from here is only ever put in an error. It never chooses which weights are loaded.
"""

import math
import re
from typing import NamedTuple

from jax_deform._core.arguments import Ints
from jax_deform.compat._checkpoint import Checkpoint

_OFFSET_NAME = re.compile(r"offset|(^|_)(off|p_conv)(\d|_|$)", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask|modulat|(^|_)m_conv(\d|_|$)", re.IGNORECASE)
_DEFORMABLE_NAME = re.compile("deform|dcn", re.IGNORECASE)


class Lookalike(NamedTuple):
    name: str  # The convolution's whole name in the state dict.
    shape: Ints
    is_alone: bool  # False if the convolution is one of several layers in a network.


def offset_predictors(layer: Checkpoint, kernel_size: Ints, channels: int) -> list[Lookalike]:
    """The likely predictors of offsets, with or without a mask, for a layer that reads `channels` channels."""
    return [
        found
        for found in _named_like(_OFFSET_NAME, layer, len(kernel_size))
        if any(channels % groups == 0 for groups in _group_counts(found.shape[0], kernel_size))
    ]


def mask_predictors(layer: Checkpoint, shape: Ints) -> list[Lookalike]:
    """The likely predictors of a mask alone, whose weight would have `shape`."""
    return [found for found in _named_like(_MASK_NAME, layer, len(shape) - 2) if found.shape == shape]


def _group_counts(outputs: int, kernel_size: Ints) -> list[int]:
    """The numbers of offset groups for which a predictor has `outputs` channels, without a mask or with one."""
    per_group = [math.prod(kernel_size) * (len(kernel_size) + has_mask) for has_mask in (0, 1)]
    return [outputs // count for count in per_group if outputs and outputs % count == 0]


def _named_like(pattern: re.Pattern[str], layer: Checkpoint, rank: int) -> list[Lookalike]:
    """The convolutions in the layer's children and siblings whose names match, but for those of other layers."""
    modules = [layer.child(name) for name in layer.children() if pattern.search(name)]
    if layer.prefix:
        parent = layer.parent()
        siblings = (name for name in parent.children() if name != layer.own_name and pattern.search(name))
        modules += [parent.child(name) for name in siblings if not _belongs_elsewhere(name, layer, rank)]
    return [
        Lookalike(name, shape, is_alone=len(shapes) == 1)
        for shapes in map(Checkpoint.weight_shapes, modules)
        for name, shape in shapes.items()
        if len(shape) == rank + 2
    ]


def _belongs_elsewhere(predictor: str, layer: Checkpoint, rank: int) -> bool:
    """Whether the name of `predictor`, a sibling of `layer`, ties it more closely to another convolution."""
    parent = layer.parent()
    rivals = [name for name in parent.children() if _could_use_a_sibling(parent.child(name), rank)]
    # detectron2's conv2_offset is conv2's, even in a state dict that has been cut down to leave conv2 out.
    if re.sub(r"\d+", "0", predictor) == re.sub(r"\d+", "0", f"{layer.own_name}_offset"):
        rivals.append(predictor.removesuffix("_offset"))
    return any(_closeness(predictor, rival) > _closeness(predictor, layer.own_name) for rival in rivals)


def _could_use_a_sibling(module: Checkpoint, rank: int) -> bool:
    """Whether `module` holds a convolution, and neither is a predictor nor has one of its own."""
    if _MASK_NAME.search(module.own_name) or any(map(_OFFSET_NAME.search, [module.own_name, *module.children()])):
        return False
    return any(len(shape) == rank + 2 for shape in module.weight_shapes().values())


def _closeness(predictor: str, convolution: str) -> tuple[bool, int]:
    """How likely `predictor` is to serve `convolution`, by their names. A larger tuple is more likely.

    A convolution is likely if the predictor's name starts with the convolution's, or if the convolution is called
    deformable and has no other number than the predictor. Among equals, the words that the names share decide.
    """
    theirs, ours = _words(predictor), _words(convolution)
    their_numbers, our_numbers = ({word for word in words if word.isdigit()} for words in (theirs, ours))
    is_namesake = predictor.startswith(f"{convolution}_") and bool(ours)
    numbers_differ = bool(their_numbers and our_numbers) and their_numbers != our_numbers
    is_deformable = bool(_DEFORMABLE_NAME.search(convolution)) and not numbers_differ
    return is_namesake or is_deformable, len(theirs & ours)


def _words(name: str) -> set[str]:
    """The words and numbers that tell a module from its siblings. "conv" and the rank in "conv2d" do not."""
    return set(re.findall(r"[a-z]+|\d+", re.sub(r"conv|[123]d(?![a-z])", "_", name.lower())))
