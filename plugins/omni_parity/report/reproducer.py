"""Writes a wrong op call as a script, and finds out whether the call is wrong in a fresh process too."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import resolve_name

from omni_core import Platform
from omni_io import write_text_file, written_aside
from omni_parity.local_paths import without_folders
from omni_parity.ops.backend import plain_torch
from omni_parity.ops.checks.findings import Finding, Layout
from omni_parity.ops.op_call import higher_precision

_TIMEOUT_SECONDS = 600
_SCRIPT = '''\
"""Calls one op on the inputs for which it was wrong. Exits with 1 if it still is, and with 2 if it cannot run."""

import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

LIMIT = {limit:.3g}  # of the relative error, from what a correct kernel makes on these inputs
PICKS = {picks}  # the indices of the result that are compared, by axis; the other axes are compared whole


def could_not_run(*exception):
    traceback.print_exception(*exception)
    sys.exit(2)


sys.excepthook = could_not_run
backend = ExitStack()  # the contexts that the device needs
{setup}
saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
inputs = []  # each as saved, and on its device


def tensor(name, shape, strides, device):
    """A saved input on its device, laid out in memory as it was."""
    on_device = saved[name].clone().to(device)
    inputs.append((saved[name], on_device))
    return on_device if strides is None else on_device.as_strided(shape, strides)


with backend, torch.no_grad():
{enter}    result = {call}
    if result is None:  # the op wrote into its first input
        result = inputs[0][1]
    elif isinstance(result, (tuple, list)):
        result = result[0]
    result = result.cpu()
    read_only = [(before, now.cpu()) for before, now in inputs[{num_written}:]]

for axis, indices in PICKS.items():
    result = result.index_select(axis, torch.tensor(indices))
expected = saved["expected"]
finite = expected.isfinite()
difference = (result.to(expected.dtype) - expected)[finite].abs().double()
size = expected[finite].abs().double()
error = difference.{measure}() / size.{measure}()
print(f"relative error {{error:.2e}}, limit {{LIMIT:.2e}}")

overwritten = any(not torch.allclose(before, now, rtol=0, atol=0, equal_nan=True) for before, now in read_only)
if overwritten:
    print("an input was overwritten")
if overwritten or not error <= LIMIT:
    sys.exit(1)
'''
_SETUP_BY_PLATFORM = """\
from importlib import import_module

from omni_core.sdk import choose_platform, resolve_settings

plugins = [import_module(name) for name in {plugins}]
settings = resolve_settings({settings}, plugins)
platform, index = choose_platform(settings.platform, plugins)
platform.activate(settings)
platform.set_device(index)
import torch
"""
_ENTER_PLATFORM = """\
    backend.enter_context(platform.precision(settings))
    backend.enter_context(platform.context())
"""


class BackendSetup(NamedTuple):
    """What a fresh process needs to know to use the candidate's device."""

    platform: Platform
    device_index: int
    settings: Mapping[str, Any]  # the keywords that the user gave

    def sources(self) -> list[dict[str, str]]:
        """The ways to set the device up, as parts of the script. The first, if it is enough, needs only torch."""
        extension = self.platform.torch_extension
        torch_alone = {"setup": "import torch\n" + (f"import {extension}\n" if extension else ""), "enter": ""}
        plugins = [plugin.__name__ for plugin in self.settings.get("plugins", ()) if isinstance(plugin, ModuleType)]
        plain = {name: value for name, value in self.settings.items() if isinstance(value, str | int | float)}
        # The script goes to a vendor, and a device needs no adapter or other file of this machine.
        plain = {name: value for name, value in plain.items() if name == "config" or without_folders(value) == value}
        plain["platform"] = f"{self.platform.name}:{self.device_index}"
        by_platform = {"setup": _SETUP_BY_PLATFORM.format(plugins=plugins, settings=plain), "enter": _ENTER_PLATFORM}
        if type(self.platform).context is not Platform.context:
            return [by_platform]
        return [torch_alone, by_platform]

    def environment(self) -> dict[str, str]:
        """The device's extension may read its settings from the environment."""
        given = {f"OMNI_{name.upper()}": value for name, value in self.settings.items() if isinstance(value, str)}
        return {**os.environ, **given}


class Reproducer(NamedTuple):
    script: Path
    reproduces: bool | None  # whether the op was wrong when the script ran; None if it could not run
    error: str | None = None  # why it could not


def write_reproducer(finding: Finding, folder: Path, setup: BackendSetup) -> Reproducer | None:
    """Write the script, with its tensors beside it, and run it. Return None if no script could name the op."""
    call = finding.call
    if call is None or finding.sample is None:
        return None
    function_name = call.replaced_function or _name_in_source(call.op)
    if not function_name:
        return None

    writer = _ArgumentWriter(finding.layouts)
    with plain_torch():
        arguments = [writer.source_of(value) for value in call.args]
        arguments += [f"{name}={writer.source_of(value)}" for name, value in call.kwargs.items()]
        expected = finding.sample.call.with_floats(higher_precision).compute_outputs()[0].contiguous()
    argument_lines = "".join(f"        {argument},\n" for argument in arguments)

    folder.mkdir(parents=True, exist_ok=True)
    script = folder / f"reproduce_{finding.op.strip('_')}.py"
    with written_aside(script.with_suffix(".pt")) as draft:
        torch.save({"expected": expected, **writer.tensors}, draft)
    for source_parts in setup.sources():
        source = _SCRIPT.format(
            limit=finding.fault.limit,
            picks=finding.sample.picks,
            call=f"{function_name}(\n{argument_lines}    )",
            measure="max" if finding.fault.is_largest_error else "norm",
            num_written=int(call.is_in_place),
            **source_parts,
        )
        write_text_file(script, source)
        reproducer = _run(script, setup.environment())
        if reproducer.reproduces:
            break
    return reproducer


def _name_in_source(op: Any) -> str | None:
    if isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):  # such as a vendor's own op
        return f"torch.ops.{op}"
    return resolve_name(op)


def _run(script: Path, environment: dict[str, str]) -> Reproducer:
    try:
        finished = subprocess.run(
            [sys.executable, script], capture_output=True, text=True, env=environment, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Reproducer(script, None, f"it did not end within {_TIMEOUT_SECONDS} s")
    if "relative error" in finished.stdout and finished.returncode in (0, 1):
        return Reproducer(script, reproduces=finished.returncode == 1)
    last_lines = finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"]
    return Reproducer(script, None, last_lines[-1])


class _ArgumentWriter:
    """Turns a call's arguments, in order, into Python source, and collects the tensors that the source names."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._layouts = iter(layouts)
        self._device = next((layout.device for layout in layouts if layout.device != "cpu"), "cpu")

    def source_of(self, value: object) -> str:
        if isinstance(value, torch.Tensor):
            return self._source_of_tensor(value)
        if isinstance(value, list):
            return f"[{self._source_of_items(value)}]"
        if isinstance(value, tuple):
            return f"({self._source_of_items(value)})"
        if isinstance(value, torch.device):
            return f"torch.device({self._device!r})"
        if isinstance(value, float):
            return f"float('{value}')"  # the repr of infinity or NaN is not valid source
        return repr(value)

    def _source_of_items(self, items: list[object] | tuple[object, ...]) -> str:
        return "".join(f"{self.source_of(item)}, " for item in items)

    def _source_of_tensor(self, tensor: torch.Tensor) -> str:
        """Save the tensor as a flat buffer, in which each element is where its original strides had it."""
        device, strides = next(self._layouts)
        name = f"input{len(self.tensors) + 1}"
        if strides == torch.empty(tensor.shape, device="meta").stride():  # not every backend has `as_strided`
            self.tensors[name] = tensor.contiguous()
            return f"tensor({name!r}, {tuple(tensor.shape)}, None, {device!r})"
        length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        buffer = tensor.new_zeros(max(length, 0))
        buffer[torch.arange(len(buffer)).as_strided(tensor.shape, strides)] = tensor
        self.tensors[name] = buffer
        return f"tensor({name!r}, {tuple(tensor.shape)}, {strides}, {device!r})"
