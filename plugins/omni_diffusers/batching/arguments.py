"""Turns a denoiser's nested arguments into a flat table and back, and compares them.

The flattening is written out, because `torch.utils._pytree` is slower at it and cannot stop at a given path. A list
that has an item for each row must stay whole, and only its path says that it is such a list.
"""

from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_diffusers.payload import Arguments

ArgumentPath = tuple[Hashable, ...]  # the keys and indexes that lead to a value, such as ("added_cond_kwargs", "ids")
Leaves = dict[ArgumentPath, Any]

_PLAIN_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, torch.Tensor)


def _children(value: object) -> list[tuple[Hashable, object]] | None:
    """The items of a plain dict, list or tuple, each with its key or index. Any other value gives None."""
    if type(value) is dict:
        return list(value.items())
    if type(value) is list or type(value) is tuple:
        return list(enumerate(value))
    return None


def flatten(value: object, keep_whole: Container[ArgumentPath] = (), path: ArgumentPath = ()) -> Leaves:
    """The innermost values by their paths. An empty container is a leaf, and so is one at a path in `keep_whole`."""
    children = _children(value)
    if not children or path in keep_whole:
        return {path: value}
    leaves: Leaves = {}
    for key, child in children:
        leaves.update(flatten(child, keep_whole, (*path, key)))
    return leaves


def unflatten(template: object, leaves: Mapping[ArgumentPath, object], path: ArgumentPath = ()) -> Any:
    """A value that is nested as `template` is, and holds these leaves."""
    if path in leaves:
        return leaves[path]
    children = {key: unflatten(child, leaves, (*path, key)) for key, child in _children(template) or ()}
    if type(template) is list:
        return list(children.values())
    if type(template) is tuple:
        return tuple(children.values())
    return children


def cloned(arguments: Arguments) -> Arguments:
    """A copy that shares no container and no tensor with the original."""
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def tensors_in(value: object) -> list[torch.Tensor]:
    """All the tensors in a nested value, which may be a model's output."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_plain(value: object) -> bool:
    """Whether the value holds only tensors and simple values. Any other object, such as a cache, may hold anything."""
    children = _children(value)
    if children is None:
        return isinstance(value, _PLAIN_TYPES)
    return all(is_plain(child) for _, child in children)


def are_equal(first: object, second: object) -> bool:
    """Whether two nested values have the same keys and the same values, including those in their tensors."""
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or (first.shape == second.shape and torch.equal(first, second))
    first_children = _children(first)
    second_children = _children(second)
    if first_children is None or second_children is None:
        return type(first) is type(second) and first == second
    if len(first_children) != len(second_children):
        return False
    for (key, child), (other_key, other_child) in zip(first_children, second_children, strict=True):
        if key != other_key or not are_equal(child, other_child):
            return False
    return True


def find_batched_paths(for_two: object, for_three: object, path: ArgumentPath = ()) -> Iterator[ArgumentPath]:
    """The paths of the tensors and lists that carry the batch, given the arguments for two outputs and for three.

    They are those whose length grows from two parts to three.
    """
    if type(for_two) is not type(for_three):
        return
    length = _length(for_two)
    if length and 3 * length == 2 * _length(for_three):
        yield path
        return
    children_for_three = dict(_children(for_three) or ())
    for key, child in _children(for_two) or ():
        yield from find_batched_paths(child, children_for_three.get(key), (*path, key))


def _length(value: object) -> int:
    """The rows of a tensor, a list or a tuple. Any other value has none."""
    if type(value) is list or type(value) is tuple:
        return len(value)
    if isinstance(value, torch.Tensor) and value.dim() > 0:
        return len(value)
    return 0
