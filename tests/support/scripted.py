"""Tiny models that have published chat templates, and follow a script."""

import json
from pathlib import Path

import pytest
import transformers

from omni_core import Omni, Probe
from omni_transformers.tiny import save_language_model
from support.texts import Script, user

TEMPLATES = Path(__file__).parents[2] / ".venv/trl/trl/chat_templates"


class Prompts(Probe):
    def on_step_input(self, ticket, inputs):
        if len(inputs["input_ids"]) > 1:
            self.last = inputs["input_ids"]
        return inputs


class Scripted:
    """A tiny model with a published template, which says what it is told to."""

    def __init__(self, template, folder, markers=(), **tokenizer_options):
        if not TEMPLATES.exists():
            pytest.skip("`make test` installs the templates")
        save_language_model("llama", folder, vocab_size=272, max_position_embeddings=8192)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **tokenizer_options)
        self.tokenizer.add_tokens(list(markers), special_tokens=True)
        self.tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
        self.tokenizer.save_pretrained(folder)
        self._script, self._prompts = Script(), Prompts()
        self.omni = Omni(folder, platform="cpu", probes=[self._script, self._prompts])

    def say(self, reply, messages=None, **fields):
        """The result of a reply. What was streamed is checked against it."""
        self._script.tokens = self.tokenizer.encode(reply)
        steps = []
        [result] = self.omni.chat(
            [messages or user("Hi")], on_progress=steps.append, **{"seed": 0, "max_tokens": 300, **fields}
        )
        assert "".join(step.text for step in steps) == result.text
        added = [step.data or {} for step in steps]
        assert "".join(data.get("reasoning", "") for data in added) == (result.reasoning or "")
        assert [call for data in added for call in data.get("tool_calls", ())] == result.tool_calls
        return result

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self._prompts.last)


def calls_in(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
