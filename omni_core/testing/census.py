"""A census lists the ops that one model needs on a device, and says which of them the device lacks or gets wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from omni_core.errors import SetupError
from omni_core.startup.registry import Registry


@dataclass(frozen=True)
class OpUsage:
    """What a model did with one op. `omni_op_census` supplies these."""

    op: str
    status: Literal["right", "wrong", "missing", "unchecked"]  # "missing" means that it raised
    calls: int
    seconds: float  # on the device or, for a missing op, on the host
    inputs: Sequence[str]  # the dtypes and shapes of its calls, the most costly first
    detail: str = ""  # what went wrong, and with which inputs
    can_run_on_host: bool = True  # whether the setting `host_ops` accepts it


@dataclass(frozen=True)
class Census:
    model: str
    ops: Sequence[OpUsage]  # the failing ones first, and then the most costly

    @property
    def failing(self) -> list[OpUsage]:
        return [usage for usage in self.ops if usage.status in ("wrong", "missing")]

    @property
    def host_ops(self) -> str:
        """The value of that setting which computes the failing ops on the host."""
        return ",".join(usage.op for usage in self.failing if usage.can_run_on_host)

    def share_of_time(self, usage: OpUsage) -> float:
        return usage.seconds / (sum(each.seconds for each in self.ops) or 1)

    def conclusion(self) -> str:
        if not self.failing:
            return f"{self.model} needs {len(self.ops)} ops, and none is missing or wrong"
        text = f"{self.model} needs {len(self.ops)} ops, and {len(self.failing)} of them fail"
        if self.host_ops:
            text += f"; to compute those on the host, use --host-ops {self.host_ops}"
        stuck = [usage.op for usage in self.failing if not usage.can_run_on_host]
        if stuck:
            text += f"; host_ops cannot stand in for {', '.join(stuck)}, which the backend must supply"
        return text


def take_census(model: str, request: dict[str, Any], settings: dict[str, Any]) -> Census:
    """Run one short request of a model on a device. `settings` are keywords of `Omni`."""
    registry = Registry(settings.get("plugins", ()))
    found = registry.collect("op_census", required=True, model=model, request=request, settings=settings)
    if not found:
        raise SetupError("no installed plugin can take a census of a model's ops")
    usages = [usage for _, usage in found]
    return Census(model, sorted(usages, key=lambda usage: (usage.status not in ("wrong", "missing"), -usage.seconds)))
