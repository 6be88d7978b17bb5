"""The list of checks, and running them."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from omni_core.errors import SetupError
from omni_core.sdk.error_text import describe
from omni_core.startup.registry import Registry
from omni_core.startup.settings_sources import load_settings

if TYPE_CHECKING:
    from omni_core.testing.subject import Subject


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    detail: str  # of a failure: what was seen, and what to fix
    seconds: float


class Conformance:
    """The checks of one platform, given as `NAME` or `NAME:INDEX`. The other keywords are as for `Omni`."""

    def __init__(self, platform: str, *, plugins: Iterable[object] = (), **settings: Any) -> None:
        self._registry = Registry(plugins := list(plugins))  # its hooks come before torch
        self._settings = load_settings(self._registry.sections(), {**settings, "platform": platform})
        self._keywords = {**settings, "platform": platform, "plugins": plugins}
        self._registry.find("platform", platform.partition(":")[0])

    @property
    def names(self) -> list[str]:
        return list(self._checks)

    def why_unusable(self) -> str | None:
        try:
            self._registry.choose_platform(self._settings.platform)
        except SetupError as error:
            return str(error)
        return None

    def run_all(self) -> Iterator[CheckResult]:
        return map(self.run, self.names)

    def run(self, name: str) -> CheckResult:
        import torch

        from omni_core.testing.subject import Nonconformity

        check, subject, started = self._checks[name], self._subject, time.perf_counter()
        try:
            subject.platform.set_device(subject.index)
            with torch.no_grad(), subject.platform.precision(subject.settings):
                passed, detail = True, check(subject) or ""
                subject.platform.synchronize(subject.index)
        except Nonconformity as failure:
            passed, detail = False, str(failure)
        except Exception as error:
            passed, detail = False, f"{describe(error)}. Fix: {_culprit(error, subject)}"
        return CheckResult(name, passed, detail, time.perf_counter() - started)

    @cached_property
    def _subject(self) -> "Subject":
        from omni_core.testing.subject import Subject

        platform, index = self._registry.choose_platform(self._settings.platform)
        try:
            platform.activate(self._settings)
        except Exception as error:
            raise SetupError(f"`activate` of platform {platform.name!r} raised {describe(error)}") from error
        return Subject(platform, index, self._settings, self._keywords)

    @cached_property
    def _checks(self) -> "dict[str, Callable[[Subject], str | None]]":
        from omni_core.testing import device_checks, noise_checks, op_checks, runner_checks

        models = self._registry.named("tiny_model")
        if broken := [problem for problem in self._registry.problems.values() if "tiny_model" in problem]:
            raise SetupError(broken[0])  # or its runner would go unchecked without a word
        return {
            "devices": device_checks.devices,
            "pickling": device_checks.pickling,
            "memory": device_checks.memory,
            "transfers": device_checks.transfers,
            "dtypes": device_checks.dtypes,
            "health probe": device_checks.health_probe,
            "host noise": noise_checks.host_noise,
            "device noise": noise_checks.device_noise,
            "global generators": noise_checks.global_generators,
            **{f"op: {name}": partial(op_checks.check_op, name) for name in op_checks.OPS},
            "tuned kernels": op_checks.tuned_kernels,
            **{f"runner: {name}": partial(runner_checks.check_runner, model) for name, model in models.items()},
            "other errors": device_checks.other_errors,
            "out of memory": device_checks.out_of_memory,  # last, in case the device does not recover
        }


def _culprit(error: Exception, subject: "Subject") -> str:
    """The platform's innermost method on the way to an error."""
    culprit, step = "the kernel that raised it", error.__traceback__
    while step:
        if step.tb_frame.f_locals.get("self") is subject.platform and step.tb_frame.f_code.co_name != "module":
            culprit = f"write or correct `{step.tb_frame.f_code.co_name}`"
        step = step.tb_next
    return culprit
