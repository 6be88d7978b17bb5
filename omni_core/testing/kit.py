"""Lists the checks and runs them. The checks import torch, so they are imported only after the plugins have loaded."""

from __future__ import annotations

import difflib
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from omni_core.errors import SetupError, describe
from omni_core.platform import Platform
from omni_core.startup.registry import Registry
from omni_core.startup.settings_sources import load_settings
from omni_core.testing.tiny_model import TinyModel

if TYPE_CHECKING:
    from omni_core.testing.subject import Check, Subject


@dataclass(frozen=True)
class CheckResult:
    """How one check ended."""

    name: str
    passed: bool
    detail: str  # for a failure, what was seen and what to fix; for a pass, anything worth knowing
    seconds: float
    traceback: str | None = None  # of the exception behind a failure, if there was one
    is_host_failure: bool = False  # whether the kit's own code failed, so that the device was not checked


class Conformance:
    """The checks of one platform, given as `NAME` or `NAME:INDEX`. The other keywords are as for `Omni`."""

    def __init__(self, platform: str, *, plugins: Iterable[object] = (), **settings: Any) -> None:
        self._plugins = list(plugins)
        self._keywords = {**settings, "platform": platform}
        self._registry = Registry(self._plugins)
        self._settings = load_settings(self._registry.sections(), self._keywords)
        name, _, _ = platform.partition(":")
        self._registry.find("platform", name)  # this raises if it is not installed

    @property
    def names(self) -> list[str]:
        """The names of all the checks, in the order in which they should run."""
        return list(self._checks)

    def why_unusable(self) -> str | None:
        """The reason why the platform cannot be checked on this machine, or None if it can."""
        try:
            self._registry.choose_platform(self._settings.platform)
        except SetupError as error:
            return str(error)
        return None

    def select(self, patterns: Iterable[str]) -> list[str]:
        """The names that match any pattern. A pattern is a whole name, or else a part of names, and may have a `*`."""
        selected = set()
        for pattern in patterns:
            wanted = " ".join(pattern.split()).lower()
            matches = [name for name in self.names if name.lower() == wanted]
            matches = matches or [name for name in self.names if fnmatchcase(name.lower(), f"*{wanted}*")]
            if not matches:
                similar = difflib.get_close_matches(pattern, self.names, cutoff=0.5) or ["conv"]
                raise SetupError(f"no check matches {pattern!r}; try {' or '.join(map(repr, similar))}")
            selected.update(matches)
        return [name for name in self.names if name in selected]

    def run_all(self, names: Iterable[str] | None = None) -> Iterator[CheckResult]:
        """Run all checks, or the named ones. They run one at a time, as their results are asked for."""
        yield from map(self.run, self.names if names is None else names)
        self.close()

    def close(self) -> None:
        """End the process that computes the CPU's outputs, if there is one. A later check starts it again."""
        if "_subject" in vars(self):
            self._subject.reference.close()

    def run(self, name: str) -> CheckResult:
        """Run one check. Whatever the device does wrong, even raising an exception, comes back as a failed result."""
        import torch

        from omni_core.testing.subject import CheckFailure, HostFailure

        check = self._checks[name]
        subject = self._subject
        platform = subject.platform
        started = time.perf_counter()
        try:
            platform.set_device(subject.index)
            with torch.no_grad(), platform.precision(subject.settings), platform.context():
                detail = check(subject) or ""
                platform.synchronize(subject.index)
        except CheckFailure as failure:
            trace = _traceback_of(failure.__cause__)
            is_host_failure = isinstance(failure, HostFailure)
            return CheckResult(name, False, str(failure), time.perf_counter() - started, trace, is_host_failure)
        except Exception as error:
            detail = f"{describe(error)}. Fix: {_what_to_fix(error, platform)}"
            return CheckResult(name, False, detail, time.perf_counter() - started, _traceback_of(error))
        return CheckResult(name, True, detail, seconds=time.perf_counter() - started)

    @cached_property
    def _subject(self) -> Subject:
        """The device, which is activated when the first check needs it."""
        from omni_core.testing.reference import CpuReference
        from omni_core.testing.subject import Subject

        platform, index = self._registry.choose_platform(self._settings.platform)
        try:
            platform.activate(self._settings)
        except Exception as error:
            raise SetupError(f"`activate` of platform {platform.name!r} raised {describe(error)}") from error
        reference = CpuReference(platform.torch_extension, self._plugins)
        return Subject(platform, index, self._settings, self._plugins, self._keywords, reference)

    @cached_property
    def _checks(self) -> dict[str, Check]:
        from omni_core.testing import (
            aliasing_checks,
            collective_checks,
            device_checks,
            error_checks,
            noise_checks,
            op_checks,
            op_table,
            runner_checks,
            transfer_checks,
        )

        checks: dict[str, Check] = {
            "devices": device_checks.check_devices,
            "pickling": device_checks.check_pickling,
            "memory": device_checks.check_memory,
            "transfers": device_checks.check_transfers,
            "reading values": device_checks.check_reading_values,
            "pinned memory": transfer_checks.check_pinned_memory,
            "side stream": transfer_checks.check_side_stream,
            "dtypes": device_checks.check_dtypes,
            "health probe": error_checks.check_health_probe,
            "host noise": noise_checks.check_host_noise,
            "device noise": noise_checks.check_device_noise,
            "portable noise": noise_checks.check_portable_noise,
            "global generators": noise_checks.check_global_generators,
        }
        for name in op_table.OPS:
            checks[f"op: {name}"] = partial(op_checks.check_op, name)
        for name in aliasing_checks.PROGRAMS:
            checks[name] = partial(aliasing_checks.check_program, name)
        checks["tuned kernels"] = op_checks.check_tuned_kernels
        checks["collectives"] = collective_checks.check_collectives
        for name, model in self._tiny_models().items():
            checks[f"runner: {name}"] = partial(runner_checks.check_runner, model)
            if model.digests and "bit_exact" in self._settings.affecting_numbers():
                checks[f"runner: {name}, bit-exact"] = partial(runner_checks.check_digests, model)
        checks["other errors"] = error_checks.check_other_errors
        checks["out of memory"] = error_checks.check_out_of_memory  # it is last, in case the device does not recover
        return checks

    def _tiny_models(self) -> dict[str, TinyModel]:
        """The plugins' tiny models. A failure to supply one is an error, or its runner would go unchecked."""
        models = self._registry.named("tiny_model")
        for problem in self._registry.problems.values():
            if "tiny_model" in problem:
                raise SetupError(problem)
        return models


def _traceback_of(error: BaseException | None) -> str | None:
    return "".join(traceback.format_exception(error)) if error else None


def _what_to_fix(error: Exception, platform: Platform) -> str:
    """Name the platform's innermost method on the way to an unexpected error. If there is none, blame the kernel."""
    advice = "the kernel that raised it"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        method = frame.f_code.co_name
        # `module` only finds the vendor's module. It is the method that needed it which has to be written.
        if frame.f_locals.get("self") is platform and method != "module":
            advice = f"write or correct `{method}`"
    return advice
