"""A platform for torch's lazy TorchScript backend: a device that we did not write, and that has real bugs.

Pass this module as a plugin: `Omni(model, platform="lazy", plugins=[lazy_platform])`. Starting the backend registers
kernels for the life of the process, and a wrong graph can take all the host's memory. So tests use `run_on_lazy`.
"""

import os
import resource
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import psutil

import omni_core
from omni_core import GeneratorNoise, Memory
from omni_core.sdk import CudaLikePlatform

OMNI_INTERFACE = 2
_MEMORY_CAP = 3 * 2**30


class LazyPlatform(CudaLikePlatform):
    name = "lazy"
    auto_priority = None
    torch_extension = "torch._lazy.ts_backend"

    def discover(self):
        return ["torch's lazy TorchScript backend"]

    def memory(self, index):
        return Memory(free=min(_MEMORY_CAP, psutil.virtual_memory().available), total=_MEMORY_CAP)

    def activate(self, settings):
        _start_backend()

    def set_device(self, index):
        """There is only one."""

    def synchronize(self, index):
        """Compute the graph so far. Otherwise it grows with every step, and is computed again for each value read."""
        import torch._lazy

        torch._lazy.mark_step(wait=True)

    def empty_cache(self):
        """It has no allocator of its own."""

    def device_noise(self, seed, index):
        return GeneratorNoise("lazy", seed, "cpu")

    # Its random ops fall back to the CPU, so the host's generator is the only one.

    def get_rng_state(self, index):
        import torch

        return [torch.get_rng_state()]

    def set_rng_state(self, index, state):
        import torch

        torch.set_rng_state(state[0])

    def seed_rng(self, index, seed):
        import torch

        torch.default_generator.manual_seed(seed)


@omni_core.hookimpl
def omni_platforms(streams):
    return [LazyPlatform(streams)]


@cache
def _start_backend():
    """torch allows this once in a process."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


def cap_memory():
    """Make this process fail to allocate, rather than take the machine's memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))


def run_on_lazy(script, *arguments, timeout=240):
    """Run Python source in a process of its own, with capped memory, and return what it printed.

    The source finds this module under the name `lazy_platform`, and its `arguments` in `sys.argv[1:]`.
    """
    source = f"import sys\nfrom support import lazy_platform\nlazy_platform.cap_memory()\n{textwrap.dedent(script)}"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-c", source, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
