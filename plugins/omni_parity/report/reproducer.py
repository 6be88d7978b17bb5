"""Writes a wrong op call as a script that needs only torch, and finds out whether it is wrong in a fresh process."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch.overrides import resolve_name

from omni_parity.ops.diagnosis import higher_precision
from omni_parity.ops.findings import Finding, Layout

_TIMEOUT_SECONDS = 600
_SCRIPT = '''\
"""Calls one op on the inputs for which it was wrong. Exits with 1 if it still is."""

from pathlib import Path

import torch
{imports}
LIMIT = {limit:.3g}  # of the relative error, from what a correct kernel makes on these inputs
saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
inputs = []  # each as saved, and on its device


def tensor(name, shape, strides, device):
    """A saved input on its device, laid out in memory as it was."""
    on_device = saved[name].to(device, copy=True)
    inputs.append((saved[name], on_device))
    return on_device.as_strided(shape, strides)


with torch.no_grad():
    result = {call}
if result is None:  # the op wrote into its first input
    result = inputs[0][1]
elif isinstance(result, (tuple, list)):
    result = result[0]

expected = saved["expected"]
finite = expected.isfinite()
difference = (result.cpu().to(expected.dtype) - expected)[finite].abs().double()
size = expected[finite].abs().double()
error = difference.{measure}() / size.{measure}()
print(f"relative error {{error:.2e}}, limit {{LIMIT:.2e}}")

read_only = inputs[{num_written}:]
overwritten = any(not torch.allclose(before, now.cpu(), rtol=0, atol=0, equal_nan=True) for before, now in read_only)
if overwritten:
    print("an input was overwritten")
if overwritten or not error <= LIMIT:
    raise SystemExit(1)
'''


class Reproducer(NamedTuple):
    script: Path
    reproduces: bool  # whether the op was wrong when the script ran


def write_reproducer(
    finding: Finding, folder: Path, torch_extension: str | None, settings: Mapping[str, object]
) -> Reproducer | None:
    """Write the script, with its tensors beside it, and run it. Return None if the op is not one of torch's.

    `torch_extension` is the module that gives torch the device. `settings` are those that the user gave.
    """
    call = finding.call
    if call is None:
        return None
    function_name = call.replaced_function or resolve_name(call.op)
    if not function_name:
        return None

    writer = _ArgumentWriter(finding.layouts)
    arguments = [writer.source_of(value) for value in call.args]
    arguments += [f"{name}={writer.source_of(value)}" for name, value in call.kwargs.items()]
    argument_lines = "".join(f"        {argument},\n" for argument in arguments)
    source = _SCRIPT.format(
        imports=f"import {torch_extension}\n" if torch_extension else "",
        limit=finding.fault.limit,
        call=f"{function_name}(\n{argument_lines}    )",
        measure="max" if finding.fault.is_largest_error else "norm",
        num_written=int(call.is_in_place),
    )
    expected = call.host_copy(higher_precision).compute_outputs()[0].contiguous()

    folder.mkdir(parents=True, exist_ok=True)
    script = folder / f"reproduce_{finding.op.strip('_')}.py"
    script.write_text(source, encoding="utf-8")
    torch.save({"expected": expected, **writer.tensors}, script.with_suffix(".pt"))
    return Reproducer(script, _fails(script, settings))


def _fails(script: Path, settings: Mapping[str, object]) -> bool:
    """Run a script, and return whether it reports a wrong result, which a mere crash does not."""
    environment = dict(os.environ)
    for name, value in settings.items():
        if isinstance(value, str):  # the device's extension may read its settings from the environment
            environment[f"OMNI_{name.upper()}"] = value
    finished = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment, timeout=_TIMEOUT_SECONDS
    )
    return finished.returncode == 1 and "relative error" in finished.stdout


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
        length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        buffer = tensor.new_zeros(max(length, 0))
        buffer[torch.arange(len(buffer)).as_strided(tensor.shape, strides)] = tensor
        name = f"input{len(self.tensors) + 1}"
        self.tensors[name] = buffer
        return f"tensor({name!r}, {tuple(tensor.shape)}, {strides}, {device!r})"
