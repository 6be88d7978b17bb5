"""Records or compiles the first steps at start-up, which also shows whether this model's can be."""

import logging
from functools import partial

from torch import Tensor

from omni_core import Platform, RunnerSpec, SetupError
from omni_core.sdk import Probes
from omni_transformers.attention.packing import Span
from omni_transformers.chat.decoders import Decoder
from omni_transformers.chat.stages import ModelStage
from omni_transformers.compiled import warm_up_compiler
from omni_transformers.replay.steps import why_not_replayed
from omni_transformers.settings import TextSettings
from omni_transformers.trials import TrialError, trial_tokens

_log = logging.getLogger("omni_transformers")
_TICKET = -1  # no job has it


def start_replaying(decoder: Decoder, stage: ModelStage, spec: RunnerSpec) -> bool:
    """Return whether the decoder may replay its steps. Raise `SetupError` if `device_graphs` is set and it may not."""
    wants_graphs = spec.settings.section(TextSettings).device_graphs
    if wants_graphs and type(spec.platform).capture_graph is Platform.capture_graph:
        raise SetupError(f"{spec.platform.name} has no device graphs; leave device_graphs unset")
    obstacle = why_not_replayed(stage.model, spec)
    if decoder.paged_cache is None:
        obstacle = "the model takes the plain path"
    if obstacle and wants_graphs:
        raise SetupError(f"device_graphs cannot be used, as {obstacle}")
    if obstacle:
        _log.info("decoding steps are not replayed, as %s", obstacle)
        return False
    if Probes(spec.probes).need_every_pass():
        _log.info("while a probe needs every pass, decoding steps are not replayed and cached prompts are not reused")
        return True

    # The second token has a past, and a position that the recording has not seen.
    tokens = trial_tokens(stage.model.config.get_text_config(), 2, salt=1)
    incoming = stage.sample_input
    decoder.forward([Span(_TICKET, 0, 1, tokens)], incoming)
    decoder.forward([Span(_TICKET, 1, 2, tokens)], incoming, may_replay=True)
    decoder.release(_TICKET)
    return True


def start_compiling(decoder: Decoder, stage: ModelStage, spec: RunnerSpec) -> None:
    """If the model is compiled, compile it now for rows of many tokens and of one."""

    def run_pass(count: int) -> Tensor:
        if decoder.paged_cache is None:
            raise TrialError("it takes the plain path, whose cache changes its shape with every token")
        tokens = trial_tokens(stage.model.config.get_text_config(), count, salt=1)
        incoming = None if stage.sample_input is None else stage.sample_input.repeat_interleave(count, dim=0)
        output = decoder.forward([Span(_TICKET, 0, count, tokens)], incoming)
        decoder.release(_TICKET)
        return output

    warm_up_compiler(stage.model, spec, [partial(run_pass, 7), partial(run_pass, 1)])
