"""The logprobs of a prompt, and the shortest length of a reply, against stock transformers."""

import math

import numpy as np
import pytest
import torch

from omni_core import InvalidRequestError, Omni
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.paged import OpenEngine
from support.texts import Script, Stock

PROMPT = "The river runs cold under the old bridge, café."


def stock_logprobs(folder, tokens):
    ids = torch.tensor([tokens])
    with torch.no_grad():
        return Stock(folder).model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize(("kind", "stages"), [("llama", 1), ("llama", 2), ("bloom", 1)])
def test_a_prompts_logprobs_in_chunks_beside_others_and_when_it_is_cached(kind, stages, tmp_path, platform):
    folder = save_language_model(kind, tmp_path)
    echoed = {"prompt": PROMPT, "echo": True, "logprobs": 2, "max_tokens": 3}
    requests = [echoed, {"prompt": PROMPT, "max_tokens": 9}, echoed | {"max_tokens": 0}]
    with OpenEngine(folder, stages, platform=platform, max_num_batched_tokens=20) as opened:
        for _ in range(2):
            ids = opened.engine.add(requests, temperature=0, ignore_eos=True)
            results = drain(opened.engine)
            scored, free, alone = (results[request_id] for request_id in ids)
            tokens = [entry.token_id for entry in scored.logprobs]
            assert tokens == Stock(folder).tokenizer.encode(PROMPT) + free.token_ids[:3]
            assert math.isnan(scored.logprobs[0].logprob)
            logprobs = [entry.logprob for entry in scored.logprobs[1:]]
            np.testing.assert_allclose(logprobs, stock_logprobs(folder, tokens), rtol=0, atol=1e-4)
            assert {len(entry.top) for entry in scored.logprobs[1:]} == {2}
            assert (alone.text, alone.token_ids) == (PROMPT, [])
            assert "".join(entry.token for entry in alone.logprobs) == PROMPT


def test_min_tokens_is_generates_min_new_tokens(llama, load):
    stock = Stock(llama)
    expected = stock.tokens("Hi", 9, min_new_tokens=5, sequence_bias={(2,): 50.0})
    [result] = load(llama).chat("Hi", temperature=0, min_tokens=5, logit_bias={2: 50})
    assert result.token_ids == expected
    assert len(expected) == 6


def test_a_stop_string_counts_only_after_min_tokens(llama):
    with Omni(llama, probes=[Script(Stock(llama).tokenizer.encode("a.b.c.d"))]) as omni:
        assert omni.chat("Hi", stop=".", min_tokens=3)[0].text == "a.b"
        for fields, cause in [({"min_tokens": 3, "max_tokens": 2}, "min_tokens"), ({"echo": True}, "needs a prompt")]:
            with pytest.raises(InvalidRequestError, match=cause):
                omni.chat("Hi", **fields)
