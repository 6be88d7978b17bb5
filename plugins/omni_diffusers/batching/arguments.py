"""A denoiser's nested arguments as a flat table, and back."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Path = tuple[Any, ...]
Leaves = dict[Path, Any]
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, torch.Tensor)


def children(value: Any) -> list[tuple[Any, Any]] | None:
    if type(value) is dict:
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else None


def flatten(value: Any, whole: Container[Path] = (), path: Path = ()) -> Leaves:
    """Containers at the paths in `whole`, and empty ones, are leaves."""
    if path in whole or not (items := children(value)):
        return {path: value}
    return {key: leaf for name, item in items for key, leaf in flatten(item, whole, (*path, name)).items()}


def rebuild(like: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    if path in leaves:
        return leaves[path]
    items = [(name, rebuild(item, leaves, (*path, name))) for name, item in children(like) or ()]
    return dict(items) if type(like) is dict else type(like)(item for _, item in items)


def cloned(value: Any) -> Any:
    """A copy that shares no container and no tensor with the original."""
    return tree_map_only(torch.Tensor, torch.clone, value)


def is_plain(value: Any) -> bool:
    """Whether it holds only tensors and simple values. An opaque object, such as a cache, may hold anything."""
    return all(isinstance(leaf, _PLAIN) or children(leaf) == [] for leaf in flatten(value).values())


def equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or (first.shape == second.shape and torch.equal(first, second))
    ours, theirs = children(first), children(second)
    if ours is None or theirs is None:
        return type(first) is type(second) and first == second
    same_names = [name for name, _ in ours] == [name for name, _ in theirs]
    return same_names and all(equal(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True))


def growing_paths(two: Any, three: Any, path: Path = ()) -> Iterator[Path]:
    """The tensors and lists that carry the batch: they grow 2:3 between a call for two outputs and one for three."""
    if type(two) is not type(three):
        return
    has_rows = type(two) in (list, tuple) or (isinstance(two, torch.Tensor) and two.dim() > 0)
    if has_rows and len(two) and len(two) * 3 == len(three) * 2:
        yield path
        return
    others = dict(children(three) or ())
    for name, item in children(two) or ():
        yield from growing_paths(item, others.get(name), (*path, name))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
