"""A real server whose tiny language model follows a script, for clients that leave tool calls to the model."""

from contextlib import ExitStack, contextmanager

import torch
import transformers

from omni_core import AsyncOmni, Probe
from omni_transformers.tiny import save_language_model
from support.serving import ThreadServer, service_for
from support.texts import MINILM, SMOL

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CALL = '<think>I need the weather.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TYPED_CALL = '<tool_call>\n{"name": "final_result", "arguments": {"city": "Oslo", "is_cold": true}}\n</tool_call>'


class Agent(Probe):
    """Calls the tool for the weather, and then repeats its answer."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self._scripts = {}

    def on_step_input(self, ticket, inputs):
        if ticket not in self._scripts:
            prompt = self._tokenizer.decode(inputs["input_ids"])
            self._scripts[ticket] = iter(self._tokenizer.encode(self._reply_to(prompt)))
        return inputs

    def on_step_output(self, ticket, logits):
        token = next(self._scripts[ticket], self._tokenizer.eos_token_id)
        return (torch.arange(len(logits)) == token).to(logits) * 100

    def _reply_to(self, prompt):
        if "</tool_response>" in prompt:
            return "It is " + prompt.rpartition("<tool_response>")[2].partition("</tool_response>")[0].strip()
        if "final_result" in prompt:
            return TYPED_CALL
        return CALL if "<tools>" in prompt else "Hello."


@contextmanager
def scripted_server(folder):
    """Serves the scripted model as "agent", beside real models for the other kinds of request."""
    save_language_model("llama", folder, max_position_embeddings=2048)
    agent = Agent(transformers.AutoTokenizer.from_pretrained(folder))
    with ExitStack() as stack:
        sources = {"agent": folder, "smol": SMOL, "embed": MINILM, "rerank": RERANKER}
        models = {
            name: stack.enter_context(AsyncOmni(source, platform="cpu", probes=[agent] if name == "agent" else []))
            for name, source in sources.items()
        }
        yield stack.enter_context(ThreadServer(service_for(models)))
