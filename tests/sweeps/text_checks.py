"""Runs one tiny text model through `Omni` and through the stock library, and compares them.

A check returns a verdict, or raises if the result is wrong or a request fails after it was queued.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from omni_core import Omni, SetupError
from omni_core.sdk import describe
from omni_transformers.tensor_parallel.joining import SPLIT_FEATURES
from sweeps.text_models import CONTEXT, save_causal_model, save_encoder, save_encoder_decoder

MATCHES = "matches"
REFUSED = "refused"
NOT_BUILT = "not built"
GATHERED = "gathered"  # in place of the path, for a model whose ranks gather the output of every layer

_CHUNK = 24  # tokens in a batch, so that the long prompt takes several
_TOLERANCE = 2e-3  # of a logit
_LONG_TEXT = "Over the hills and a great way off, the wind shall blow my top-knot off."
_SPECIAL_TEXT = "a<pad>b</s>c<mask>d<pad>"


class Verdict(NamedTuple):
    status: str
    detail: str  # the path that it takes, or the reason


class _Case(NamedTuple):
    prompt: str
    max_tokens: int | None  # None fills the context
    seed: int | None = None  # None is greedy


_CASES = [
    _Case("H", 10),
    _Case(_LONG_TEXT[: CONTEXT - 6], None),
    _Case(_SPECIAL_TEXT, 4),
    _Case(_LONG_TEXT[:13], 5, seed=3),
]


def _load(folder):
    return Omni(folder, platform="cpu", max_num_batched_tokens=_CHUNK)


def _path_of(result):
    path = "packed" if result.fast_paths["packed batches"] == "on" else "plain"
    return path if result.fast_paths.get(SPLIT_FEATURES, "on") == "on" else GATHERED


def _refusal(error, folder):
    return Verdict(REFUSED, describe(error).replace(str(folder), "MODEL"))


def _generate(model, tokenizer, case):
    ids = torch.tensor([tokenizer.encode(case.prompt)])
    options = {"do_sample": False}
    if case.seed is not None:
        options = {"do_sample": True, "top_k": 0}
        torch.manual_seed(case.seed)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=case.max_tokens or CONTEXT - ids.shape[1],
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
        **options,
    )
    if not all(scores.max().isfinite() for scores in output.logits):
        raise ValueError("its logits are not finite")
    return output.sequences[0, -len(output.logits) :].tolist(), output


def _race_scores(output, seed):
    """For each step, the scores of which `generate` took the highest. Sampling adds noise to them."""
    scores = torch.cat(output.scores)
    if seed is None:
        return scores
    generator = torch.Generator().manual_seed(seed)
    times = torch.stack([torch.empty_like(row).exponential_(generator=generator) for row in scores])
    return scores - times.log()


def _compare_reply(result, case, tokens, output):
    scores = _race_scores(output, case.seed)
    for step, (entry, token) in enumerate(zip(result.logprobs, tokens, strict=False)):
        table = output.logits[step][0].log_softmax(0)
        for candidate in (entry, *entry.top):
            gap = abs(candidate.logprob - table[candidate.token_id].item())
            assert gap < _TOLERANCE, f"{case}: a logprob of step {step} is off by {gap:.1e}"
        if entry.token_id != token:
            margin = abs(scores[step, token] - scores[step, entry.token_id])
            assert margin < _TOLERANCE, f"{case}: {result.token_ids}, and generate gives {tokens}"
            return  # a near-tie, after which the replies may differ
    assert result.token_ids == tokens, f"{case}: {result.token_ids}, and generate gives {tokens}"


def _request(case, has_context):
    request = {"prompt": case.prompt, "max_tokens": case.max_tokens, "temperature": 0, "logprobs": 5}
    if case.seed is not None:
        request.update(temperature=1, seed=case.seed)
    if case.max_tokens is None and not has_context:
        request["max_tokens"] = CONTEXT - len(case.prompt) - 1
    return request


def _results_on_one_device(folder, requests):
    with _load(folder) as omni:
        return omni.chat(requests)


def check_encoder_decoder(model_type, folder):
    cases = [case._replace(max_tokens=case.max_tokens or 30) for case in _CASES]
    try:
        save_encoder_decoder(model_type, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        expected = [_generate(stock, tokenizer, case) for case in cases]
    except Exception as error:
        return Verdict(NOT_BUILT, describe(error))
    try:
        with Omni(folder, platform="cpu", max_num_seqs=3) as omni:  # so that one reply joins late
            results = omni.chat([_request(case, has_context=True) for case in cases])
    except SetupError as error:
        return _refusal(error, folder)
    for result, case, (tokens, output) in zip(results, cases, expected, strict=True):
        _compare_reply(result, case, tokens, output)
    return Verdict(
        MATCHES, "paged" if results[0].fast_paths["paged attention for an encoder-decoder"] == "on" else "plain"
    )


def check_split_model(pool, model_type, folder):
    """The same check as `check_causal_model`, on the ranks of a `RankPool`."""
    run = partial(pool.results, tensor_parallel_size=pool.count, max_num_batched_tokens=_CHUNK)
    return check_causal_model(model_type, folder, run)


def check_causal_model(model_type, folder, run=_results_on_one_device):
    try:
        save_causal_model(model_type, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = [_generate(stock, tokenizer, case) for case in _CASES]
    except Exception as error:
        return Verdict(NOT_BUILT, describe(error))
    has_context = CONTEXT in stock.config.get_text_config().to_dict().values()
    try:
        results = run(folder, [_request(case, has_context) for case in _CASES])
    except SetupError as error:
        return _refusal(error, folder)
    for result, case, (tokens, output) in zip(results, _CASES, expected, strict=True):
        _compare_reply(result, case, tokens, output)
    return Verdict(MATCHES, _path_of(results[0]))


def _encode_alone(stock, text):
    """In a batch, the padding changes what some stock encoders give."""
    vector = stock.encode(text)
    if not np.isfinite(vector).all():
        raise ValueError("its vectors are not finite")
    return vector


def check_encoder(model_type, folder):
    texts = ["A", _SPECIAL_TEXT, "A cat sat", "A dog sat", "Cats sit too", _LONG_TEXT[:41]]
    try:
        save_encoder(model_type, folder)
        stock = SentenceTransformer(str(folder), device="cpu")
        expected = [_encode_alone(stock, text) for text in texts]
    except Exception as error:
        return Verdict(NOT_BUILT, describe(error))
    try:
        omni = _load(folder)
    except SetupError as error:
        return _refusal(error, folder)
    with omni:
        *results, cut = omni.embed([*texts, {"input": _LONG_TEXT * 2, "truncate_prompt_tokens": -1}])
    stock.max_seq_length = cut.outputs[0].prompt_tokens  # left alone, it overruns the positions of RoBERTa's kin
    expected.append(_encode_alone(stock, _LONG_TEXT * 2))
    assert cut.outputs[0].prompt_tokens >= CONTEXT - 2, "the text was cut short of the model's limit"
    for result, vector in zip([*results, cut], expected, strict=True):
        gap = np.linalg.norm(result.embedding - vector) / np.linalg.norm(vector)
        assert gap < 2e-4, f"the vector of {result.request.input!r} is off by {gap:.1e}"
    return Verdict(MATCHES, _path_of(results[0]))
