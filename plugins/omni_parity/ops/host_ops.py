"""The probe behind the `host_ops` setting. Importing this module loads no torch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from omni_core import Probe, SetupError

if TYPE_CHECKING:
    import torch


class HostOps(Probe):
    """Computes the named ops on the host, so that a device whose kernels for them are wrong can still serve.

    That holds while the model loads too, so a faulty kernel cannot spoil a start-up trial or a precomputed table.
    """

    name = "host_ops"

    def __init__(self, op_names: frozenset[str]) -> None:
        self._op_names = op_names

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        from omni_parity.ops.op_call import is_op_name
        from omni_parity.ops.patches import stored_patches_as_ops

        for name in sorted(self._op_names):
            if not is_op_name(name):
                raise SetupError(
                    f"host_ops names {name!r}, which is not an op of torch that computes values; "
                    "spell each op as a parity report does"
                )
        # This context is never left. It lasts as long as the probe, and so as long as the model.
        self._stored_patches = stored_patches_as_ops(modules.values())
        self._stored_patches.__enter__()

    def context(self) -> AbstractContextManager[object]:
        from omni_parity.ops.intercept import Interceptor
        from omni_parity.ops.op_call import OpCall

        return Interceptor(OpCall.run_on_host, only=self._op_names)
