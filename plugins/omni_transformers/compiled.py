"""Start-up for a model whose blocks are compiled: the trials run uncompiled, and then the compiler is warmed up."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import Probes, QuantizedWeight, compile_blocks, compiled_modules, record_fast_path, trial_failure
from omni_transformers.settings import TextSettings
from omni_transformers.trials import perturbed_results, require_agreement

_COMPILED_BLOCKS = "compiled blocks"
_MAX_VERSIONS = 32  # of a block; each kind of layer takes two, and torch's limit of 8 is too few for Gemma 4


def without_compiler(model: PreTrainedModel) -> AbstractContextManager[object]:
    """The trials call a model in ways that no step does, and each would use up one of its compiled versions."""
    return torch.compiler.set_stance("force_eager") if compiled_modules(model) else nullcontext()


def compile_by_default(model: PreTrainedModel, spec: RunnerSpec, passes: Sequence[Callable[[], Tensor]]) -> None:
    """Compile the blocks if `compile` is unset and the platform wants that. If it fails, warn and undo it."""
    is_unset = spec.settings.affecting_numbers().get("compile") is None
    is_wanted = (
        is_unset
        and not spec.settings.section(TextSettings).enforce_eager
        and spec.platform.kernels().compile_by_default
    )
    # Compiled code hides its ops from a probe, and would reorder the arithmetic that these two settings fix.
    needs_own_code = spec.is_bit_exact or spec.settings.deterministic or Probes(spec.probes).need_every_pass()
    if not is_wanted or needs_own_code or compiled_modules(model):
        return
    blocks = compile_blocks(model, dynamic=None)
    with torch._dynamo.config.patch(recompile_limit=_MAX_VERSIONS):
        failure = _compiler_failure(model, spec, passes) if blocks else "it names no repeated blocks"
    record_fast_path(_COMPILED_BLOCKS, failure)
    if failure:
        for block in blocks:
            del block.forward


def warm_up_compiler(model: PreTrainedModel, spec: RunnerSpec, passes: Sequence[Callable[[], Tensor]]) -> None:
    """If `compile` is set, run some passes, and raise `SetupError` if one differs from the same pass uncompiled."""
    if not any(transform.name == "compile" for transform in spec.transforms):
        return
    if spec.settings.section(TextSettings).enforce_eager:
        raise SetupError("compile asks for the compiler, which enforce_eager turns off; set only one")
    failure = _compiler_failure(model, spec, passes)
    if failure:
        raise SetupError(f"{type(model).__name__} cannot be compiled ({failure}); leave compile unset")
    record_fast_path(_COMPILED_BLOCKS, None)


def _compiler_failure(model: PreTrainedModel, spec: RunnerSpec, passes: Sequence[Callable[[], Tensor]]) -> str | None:
    logging.getLogger("omni_core").info("compiling")  # this is the log that the command shows
    rounds_inputs = any(
        isinstance(weight, QuantizedWeight) and weight.format.rounds_inputs for weight in model.parameters()
    )
    precision = torch.bfloat16 if rounds_inputs else model.dtype  # which has 8 bits too

    def compare() -> None:
        for run_pass in passes:
            run_plain = partial(_run_uncompiled, model, run_pass)
            perturbed = perturbed_results(model, run_plain, precision)
            expected = run_plain()
            require_agreement(run_pass(), expected, precision, spec.settings, perturbed)

    return trial_failure(compare)


def _run_uncompiled(model: PreTrainedModel, run_pass: Callable[[], Tensor]) -> Tensor:
    with without_compiler(model):
        return run_pass()
