"""The setting that keeps a faulty op on the host while serving. Importing this loads no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import Field

from omni_core import AffectsNumbers, Probe, SettingsSection, SetupError


class ParitySettings(SettingsSection):
    host_ops: AffectsNumbers[str | None] = Field(
        None, description="Ops to compute on the host, as a parity report names them: A,B."
    )


class HostOps(Probe):
    name = "host_ops"

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names

    def attach(self, modules: Mapping[str, Any]) -> None:
        from omni_parity.ops.op_call import is_op
        from omni_parity.ops.patches import captured_patches_as_ops

        if unknown := sorted(name for name in self._names if not is_op(name)):
            raise SetupError(f"host_ops names {unknown[0]!r}, which is not an op of torch that computes values")
        self._for_good = captured_patches_as_ops(modules.values())
        self._for_good.__enter__()

    @contextmanager
    def context(self) -> Iterator[None]:
        from omni_parity.ops.op_call import Interceptor, run_on_host

        with Interceptor(lambda call: run_on_host(call) if call.name in self._names else call.run()):
            yield
