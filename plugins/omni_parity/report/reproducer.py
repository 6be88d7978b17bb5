"""Writes a faulty call as a script and its tensors, and sees whether it fails in a fresh process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import resolve_name

from omni_parity.ops.audit import Finding
from omni_parity.ops.diagnosis import higher

_SCRIPT = '''\
"""Calls one op on the inputs for which it was wrong. Exits with 1 if it still is."""

from pathlib import Path

import torch
{imports}
LIMIT = {limit:.3g}  # of the relative error, from what a correct kernel makes on these inputs
saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
inputs = []


def tensor(name, shape, strides, device):
    """Laid out in memory as it was."""
    inputs.append((saved[name], saved[name].to(device, copy=True)))
    return inputs[-1][1].as_strided(shape, strides)


with torch.no_grad():
    result = {call}
result = result[0] if isinstance(result, (tuple, list)) else inputs[0][1] if result is None else result
got, expected = result.cpu().to(saved["expected"].dtype), saved["expected"]
gap = (got - expected)[expected.isfinite()].abs().double()
size = expected[expected.isfinite()].abs().double()
error = {measure}
overwritten = any(not torch.allclose(before, now.cpu(), 0, 0, True) for before, now in inputs[{writes}:])
print(f"relative error {{error:.2e}}, limit {{LIMIT:.2e}}" + ", and an input was overwritten" * overwritten)
raise SystemExit(int(overwritten or not error <= LIMIT))
'''


def write_reproducer(finding: Finding, folder: Path, extension: str | None, settings: dict[str, Any]) -> dict[str, Any]:
    call = finding.call
    path = call and (getattr(call.op, "path", None) or resolve_name(call.op))
    if not call or not path:
        return {}
    tensors: dict[str, torch.Tensor] = {"expected": call.on_host(higher).results()[0].contiguous()}
    layouts = iter(finding.layouts)
    device = next((device for device, _ in finding.layouts if device != "cpu"), "cpu")
    arguments = [_source(value, tensors, layouts, device) for value in call.args]
    arguments += [f"{name}={_source(value, tensors, layouts, device)}" for name, value in call.kwargs.items()]
    text = _SCRIPT.format(
        imports=f"import {extension}\n" if extension else "",
        limit=finding.limit,
        call=f"{path}(\n" + "".join(f"        {argument},\n" for argument in arguments) + "    )",
        measure="gap.max() / size.max()" if "largest" in finding.evidence else "gap.norm() / size.norm()",
        writes=int(call.writes),
    )
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / f"reproduce_{finding.op.strip('_')}.py"
    script.write_text(text, encoding="utf-8")
    torch.save(tensors, script.with_suffix(".pt"))
    # A vendor's extension may read its settings from the environment.
    variables = {f"OMNI_{name.upper()}": value for name, value in settings.items() if isinstance(value, str)}
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | variables, timeout=600
    )
    return {"reproducer": str(script), "reproduces": done.returncode == 1 and "relative error" in done.stdout}


def _source(value: Any, tensors: dict[str, torch.Tensor], layouts: Iterator[Any], device: str) -> str:
    if isinstance(value, torch.Tensor):
        place, strides = next(layouts)
        span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
        flat = tensors[name := f"input{len(tensors)}"] = value.new_zeros(max(span, 0))
        flat[torch.arange(len(flat)).as_strided(value.shape, strides)] = value
        return f"tensor({name!r}, {tuple(value.shape)}, {strides}, {place!r})"
    if isinstance(value, list | tuple):
        items = "".join(f"{_source(item, tensors, layouts, device)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, torch.device):
        return f"torch.device({device!r})"
    return f"float('{value}')" if isinstance(value, float) else repr(value)
