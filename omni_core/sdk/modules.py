"""Facts about a loaded model's modules and weights, which both platforms and runners need."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from omni_core.startup.cache_folder import code_cache_folder

COMPILED_BLOCKS = "compiled blocks"  # the name of the fast path


class WeightOwner(NamedTuple):
    """A module that holds a parameter, and its name for it. A tied weight has several owners."""

    module: nn.Module
    name: str


def owned_parameters(root: nn.Module) -> Iterator[tuple[Tensor, list[WeightOwner]]]:
    """Each parameter once, with its owners. None is kept alive here, so one that is replaced is freed at once."""
    owners_by_id: dict[int, list[WeightOwner]] = {}
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                owners_by_id.setdefault(id(weight), []).append(WeightOwner(module, name))
    for owners in owners_by_id.values():
        module, name = owners[0]
        yield getattr(module, name), owners


def replace_parameter(owners: list[WeightOwner], weight: Tensor) -> None:
    """Give all the owners of a parameter another tensor in its place."""
    if not isinstance(weight, nn.Parameter):
        weight = nn.Parameter(weight, requires_grad=False)
    for module, name in owners:
        module._parameters[name] = weight


def stored_bytes(weight: Tensor) -> int:
    """The memory that a weight takes. A quantised one takes less than its shape and dtype suggest."""
    if not is_traceable_wrapper_subclass(weight):
        return weight.nbytes
    inner_names, _ = weight.__tensor_flatten__()
    return sum(stored_bytes(getattr(weight, name)) for name in inner_names)


def compiled_modules(root: nn.Module) -> list[nn.Module]:
    """The modules that `torch.compile` has been applied to, in any of its three ways."""
    compiled = []
    for module in root.modules():
        is_wrapped = module._compiled_call_impl is not None or "_orig_mod" in module._modules
        if is_wrapped or hasattr(module.forward, "_torchdynamo_orig_callable"):
            compiled.append(module)
    return compiled


def compile_blocks(model: nn.Module, dynamic: bool | None) -> list[nn.Module]:
    """Apply `torch.compile` to the blocks that a model repeats, and return them. They share their compiled code.

    The blocks are the members of lists whose classes the model names. `del block.forward` undoes this.
    """
    if torch.__version__ < "2.13" and not torch.cuda.is_available():
        _keep_device_guard_alive()
    _keep_compiled_code()
    class_names = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ()
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = [block for members in lists for block in members if type(block).__name__ in class_names]
    for block in blocks:
        # Hooks, such as those of offload and of step caches, stay outside a compiled `forward`.
        block.forward = torch.compile(block.forward, dynamic=dynamic)
    return blocks


def _keep_compiled_code() -> None:
    """Move the compiler's cache to the user's own, unless they have chosen a place. torch's is a temporary folder."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    folder = code_cache_folder() if cache_dir() == default_cache_dir() else None
    if folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


@cache
def _keep_device_guard_alive() -> ThreadPoolExecutor:
    """With no GPU, torch 2.11's compiler installs a stand-in for CUDA that is freed when its thread ends.

    The next engine to compile would then crash the process. So a thread that lasts installs it first.
    """
    thread = ThreadPoolExecutor(1, thread_name_prefix="omni-device-guard")
    thread.submit(torch._C._ensureCUDADeviceGuardSet).result()
    return thread
