"""The probe behind the `host_ops` setting. Importing this module loads no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from omni_core import Platform, Probe, SetupError

if TYPE_CHECKING:
    import torch

    from omni_parity.ops.backend import Backend


class HostOps(Probe):
    """Computes the named ops on the host, so that a device whose kernels for them are wrong can still serve.

    That holds while the model loads too, so a faulty kernel cannot spoil a start-up trial or a precomputed table.
    """

    name = "host_ops"

    def __init__(self, op_names: frozenset[str]) -> None:
        self._op_names = op_names
        self._platform: Platform | None = None

    def use_platform(self, platform: Platform, index: int) -> None:
        self._platform = platform

    @cached_property
    def _backend(self) -> Backend:
        from omni_parity.ops.backend import Backend

        return Backend(self._platform)

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        from omni_parity.ops.op_call import is_op_name
        from omni_parity.ops.patches import stored_patches_as_ops

        for name in sorted(self._op_names):
            if not is_op_name(name) and name not in self._backend.references:
                raise SetupError(
                    f"host_ops names {name!r}, which is not an op of torch that computes values; "
                    "spell each op as a parity report does"
                )
        # This context is never left. It lasts as long as the probe, and so as long as the model.
        self._stored_patches = stored_patches_as_ops(modules.values())
        self._stored_patches.__enter__()

    @contextmanager
    def context(self) -> Iterator[None]:
        from omni_parity.ops.intercept import Interceptor
        from omni_parity.ops.op_call import OpCall

        def run_on_host(call: OpCall) -> object:
            with self._backend.in_use():
                return call.run_on_host()

        with Interceptor(run_on_host, only=self._op_names):
            yield
