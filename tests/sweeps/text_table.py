"""Sweeps every text architecture, and writes the table of supported text models: `python -m sweeps.text_table`."""

import re
import tempfile
import textwrap
from collections import defaultdict
from contextlib import closing
from functools import cache
from pathlib import Path

import transformers

from support.ranks import RankPool
from sweeps.text_checks import (
    GATHERED,
    MATCHES,
    NOT_BUILT,
    REFUSED,
    check_causal_model,
    check_encoder,
    check_encoder_decoder,
    check_split_model,
)
from sweeps.text_models import CAUSAL_TYPES, ENCODER_DECODER_TYPES, ENCODER_TYPES

TABLE = Path(__file__).parents[2] / "docs/supported-text-models.md"

_HEADINGS = {
    MATCHES: "On the {} path",
    REFUSED: "Refused",
    NOT_BUILT: "Untried, as the sweep has no tiny model of them that the stock library can run",
}
_INTRODUCTION = """\
# Supported text models

This page lists each `model_type` of transformers {version} that can write or embed a text. Each
was built at a tiny size with random weights, saved, loaded through `Omni` on the CPU in float32, and compared with
the stock library. `PYTHONPATH=tests python -m sweeps.text_table` writes the page, so do not edit it by hand.

- A **language model** must give the tokens and logprobs of `generate` for four prompts in one batch. They include a
  prompt that is longer than a chunk and than any sliding window, a reply that fills the context, a text that spells
  out special tokens, and a sampled reply.
- An **embedding model** must give the vector that sentence-transformers gives for each text alone, for seven texts in
  one batch. One spells out special tokens, and one is cut to the model's limit.
- An **encoder-decoder** is checked as a language model is, with one reply that joins late. A type such as `bart` is
  also listed for its decoder alone, and for its encoder as an embedding model.

[Chat and embeddings](text.md#the-packed-path) explains the packed and the plain path. A type that is not listed here
gets the same trial when it is loaded.
"""


@cache
def verdict_of(check, model_type):
    with tempfile.TemporaryDirectory() as folder:
        return check(model_type, Path(folder))


def causal_verdicts():
    return {model_type: verdict_of(check_causal_model, model_type) for model_type in CAUSAL_TYPES}


@cache
def split_verdicts():
    """The verdict on two ranks of each type that matches on one device."""
    verdicts = {}
    with closing(RankPool(2)) as pool:
        for model_type in [name for name, verdict in causal_verdicts().items() if verdict.status == MATCHES]:
            with tempfile.TemporaryDirectory() as folder:
                verdicts[model_type] = check_split_model(pool, model_type, Path(folder))
    return verdicts


def encoder_verdicts():
    return {model_type: verdict_of(check_encoder, model_type) for model_type in ENCODER_TYPES}


def encoder_decoder_verdicts():
    return {model_type: verdict_of(check_encoder_decoder, model_type) for model_type in ENCODER_DECODER_TYPES}


def matching_types(title):
    """The types that a section of the written page says match."""
    section = TABLE.read_text().split(f"## {title}")[1].split("\n## ")[0]
    return sorted(re.findall(r"`(.+?)`", "".join(part for part in section.split("\n\n") if part.startswith("On the"))))


def page():
    introduction = _INTRODUCTION.format(version=".".join(transformers.__version__.split(".")[:2]))
    sections = [_section("Language models", causal_verdicts()), _section("Embedding models", encoder_verdicts())]
    sections.append(_section("Encoder-decoders", encoder_decoder_verdicts()))
    return "\n".join([introduction, *sections, _split_section(split_verdicts())])


def _split_section(verdicts):
    def names(is_listed):
        return ", ".join(f"`{name}`" for name, verdict in verdicts.items() if is_listed(*verdict))

    num_matching = [verdict.status for verdict in verdicts.values()].count(MATCHES)
    paragraphs = [
        f"{num_matching} types of language model pass the same check with "
        "[`tensor_parallel_size=2`](scaling.md#one-language-model-on-several-devices).",
        f"These are split: {names(lambda status, path: status == MATCHES and path != GATHERED)}.",
        f"These are split, and gather the output of every layer: {names(lambda status, path: path == GATHERED)}.",
        f"These are refused: {names(lambda status, path: status == REFUSED)}.",
    ]
    filled = [textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in paragraphs]
    return "\n\n".join(["## On two ranks", *filled]) + "\n"


def _section(title, verdicts):
    statuses = [verdict.status for verdict in verdicts.values()]
    lines = [f"## {title}", ""]
    lines += [f"{statuses.count(MATCHES)} types match, and {statuses.count(REFUSED)} are refused at load.", ""]
    groups = defaultdict(list)
    for model_type, (status, detail) in verdicts.items():
        groups[_HEADINGS[status].format(detail)].append(f"`{model_type}`")
    for heading in sorted(groups):
        lines += [textwrap.fill(f"{heading}: {', '.join(groups[heading])}.", 120, break_on_hyphens=False), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    TABLE.write_text(page())
