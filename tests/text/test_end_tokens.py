"""A reply that is held to a grammar may end with any of its model's end tokens, and only once it is whole."""

import numpy as np
from transformers import AutoTokenizer

from omni_transformers.structured.constraints import GrammarCompiler


def test_every_end_token_is_allowed_once_the_reply_may_end(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end of turn|>"]})
    end_tokens = [tokenizer.eos_token_id, len(tokenizer) - 1]
    grammars = GrammarCompiler(tokenizer, end_tokens)
    for begun, may_end in [("a", 0), ("ab", 1)]:
        bits = grammars.start("start: /ab+/", begun).result().token_mask()
        assert np.unpackbits(bits, bitorder="little")[end_tokens].tolist() == [may_end] * 2
