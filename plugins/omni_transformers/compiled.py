"""Start-up for a model that has compiled blocks: the trials run uncompiled, and then the compiler is warmed up."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import QuantizedWeight, compiled_modules
from omni_transformers.trials import require_agreement, trial_failure

_log = logging.getLogger("omni_core")


def without_compiler(model: PreTrainedModel) -> AbstractContextManager[object]:
    """The trials call a model in ways that no step does, and each would use up one of its compiled versions."""
    return torch.compiler.set_stance("force_eager") if compiled_modules(model) else nullcontext()


def warm_up_compiler(model: PreTrainedModel, spec: RunnerSpec, passes: list[Callable[[], Tensor]]) -> None:
    """Run some passes compiled, and raise `SetupError` if one differs from the same pass uncompiled."""
    if not any(transform.name == "compile" for transform in spec.transforms):
        return
    _log.info("compiling")

    def compare() -> None:
        for run_pass in passes:
            with without_compiler(model):
                expected = run_pass()
            rounds_inputs = any(
                isinstance(weight, QuantizedWeight) and weight.format.rounds_inputs for weight in model.parameters()
            )
            precision = torch.bfloat16 if rounds_inputs else model.dtype  # which has 8 bits too
            require_agreement(run_pass(), expected, precision, spec.settings)

    failure = trial_failure(spec, compare)
    if failure:
        raise SetupError(f"{type(model).__name__} cannot be compiled ({failure}); leave compile unset")
