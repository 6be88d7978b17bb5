"""What the chat preparer hands to the chat runner."""

from dataclasses import dataclass

from omni_transformers.sampling.logit_rules import LogitRules
from omni_transformers.sampling.token_tables import TokenTable
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.vision.inputs import PictureInputs


@dataclass(frozen=True)
class Prompt:
    """A request's tokens, and all else that the runner needs besides the request's own fields. It is pickled."""

    tokens: list[int]
    eos_token_ids: frozenset[int]  # the model's; empty under `ignore_eos`
    stop_token_ids: TokenTable | None
    logit_bias: TokenTable | None
    rules: LogitRules  # from the model's generation settings
    warnings: list[str]
    reply_format: ReplyFormat
    pictures: PictureInputs | None
    # For an encoder-decoder: what its encoder reads. `tokens` is then the start of its decoder's sequence.
    source: list[int] | None = None
    num_beams: int = 1
