"""Start-up for a model whose blocks are compiled: the trials run uncompiled, and then the compiler is warmed up."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import (
    COMPILED_BLOCKS,
    QuantizedWeight,
    compile_blocks,
    compiled_modules,
    compiles_by_default,
    record_fast_path,
    trial_failure,
)
from omni_transformers.trials import perturbed_results, require_agreement

_MAX_VERSIONS = 32  # of a block; each kind of layer takes two, and torch's limit of 8 is too few for Gemma 4


def without_compiler(model: PreTrainedModel) -> AbstractContextManager[object]:
    """The trials call a model in ways that no step does, and each would use up one of its compiled versions."""
    return torch.compiler.set_stance("force_eager") if compiled_modules(model) else nullcontext()


def compile_by_default(model: PreTrainedModel, spec: RunnerSpec, passes: Sequence[Callable[[], Tensor]]) -> None:
    """Compile the blocks if `compile` is unset and the platform wants that. If it fails, warn and undo it."""
    if not compiles_by_default(model, spec):
        return
    # A size becomes variable once a second one is seen. An encoder is warmed up with only one, so it must be told.
    blocks = compile_blocks(model, dynamic=None if model.can_generate() else True)
    with torch._dynamo.config.patch(recompile_limit=_MAX_VERSIONS):
        failure = _compiler_failure(model, spec, passes) if blocks else "it names no repeated blocks"
    record_fast_path(COMPILED_BLOCKS, failure)
    if failure:
        for block in blocks:
            del block.forward


def warm_up_compiler(model: PreTrainedModel, spec: RunnerSpec, passes: Sequence[Callable[[], Tensor]]) -> None:
    """If `compile` is set, run some passes, and raise `SetupError` if one differs from the same pass uncompiled."""
    if not any(transform.name == "compile" for transform in spec.transforms):
        return
    failure = _compiler_failure(model, spec, passes)
    if failure:
        raise SetupError(f"{type(model).__name__} cannot be compiled ({failure}); leave compile unset")
    record_fast_path(COMPILED_BLOCKS, None)


def _compiler_failure(model: PreTrainedModel, spec: RunnerSpec, passes: Sequence[Callable[[], Tensor]]) -> str | None:
    logging.getLogger("omni_core").info("compiling")  # this is the log that the command shows
    precision = QuantizedWeight.precision_of(model, model.dtype)

    def compare() -> None:
        for run_pass in passes:
            run_plain = partial(_run_uncompiled, model, run_pass)
            perturbed = perturbed_results(model, run_plain, precision)
            expected = run_plain()
            require_agreement(run_pass(), expected, precision, spec.settings, perturbed)

    return trial_failure(compare, together=True)


def _run_uncompiled(model: PreTrainedModel, run_pass: Callable[[], Tensor]) -> Tensor:
    with without_compiler(model):
        return run_pass()
