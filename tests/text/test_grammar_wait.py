"""A reply waits for its grammar without holding up the others."""

import threading

import pytest

from omni_core import Omni
from omni_transformers.structured.grammar_trial import compiler_thread


@pytest.mark.parametrize("platform", ["cpu", "sim"])
def test_a_free_reply_goes_on_while_a_grammar_is_compiled(llama, platform):
    free_reply_is_done = threading.Event()
    held_up = compiler_thread("start").submit(free_reply_is_done.wait, 60)

    def on_progress(progress):
        steps.append(progress)
        if len(steps) == 4:
            free_reply_is_done.set()

    steps = []
    requests = [{"prompt": "a", "structured_outputs": {"choice": ["yes"]}}, {"prompt": "b", "ignore_eos": True}]
    with Omni(llama, platform=platform) as omni:
        shaped, _ = omni.chat(requests, max_tokens=4, on_progress=on_progress)
    assert held_up.result()
    assert shaped.text == "yes"
