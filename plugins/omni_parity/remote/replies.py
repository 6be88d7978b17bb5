"""Judges a server's language model on the reference's tokens, and its prompts apart from that."""

from contextlib import suppress

import numpy as np

from omni_core import SetupError
from omni_parity.capture.likely_tokens import token_rows
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.trace import Trace
from omni_parity.compare.causes import setup_cause
from omni_parity.compare.measures.accuracy import mean_divergence
from omni_parity.compare.measures.metrics import first_difference
from omni_parity.compare.measures.replies import has_filter_or_penalty, token_positions
from omni_parity.compare.setup.differences import prompt_difference
from omni_parity.remote.client import Json, RefusedError, Server
from omni_parity.remote.logprobs import NUM_ALTERNATIVES, LogprobReader, Position, divergence
from omni_parity.report.schema import CaseReport, Cause, OutputComparison, Part

_TOKENS_AT_ONCE = 8  # those after the first that leaves the reference's are wasted
_OTHER_PROMPT_KL = 0.02  # a server's first token is never this far from itself for the same prompt
_CLEAR_LEAD = np.log(2)
_TEMPLATE_FIELDS = ("messages", "tools", "chat_template_kwargs", "reasoning_effort")
_OPENAI_FIELDS = (
    *_TEMPLATE_FIELDS,
    "prompt",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "logit_bias",
    "response_format",
    "presence_penalty",
    "frequency_penalty",
)
# Most servers know these too. They are sent only if they do something.
_OTHER_FIELDS = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,), "min_tokens": (0,)}
_OTHER_FIELDS |= {"ignore_eos": (False,), "stop_token_ids": (), "structured_outputs": ()}
_AS_IDS = {"return_tokens_as_token_ids": True}


class ReplyCheck:
    def __init__(self, server: Server, recording: Recording) -> None:
        if not all(trace.likely for trace in recording.cases):
            raise SetupError("this recording is too old to hold what a server is compared with; record it again")
        if any(trace.num_beams for trace in recording.cases):
            raise SetupError("a server cannot be made to follow an encoder-decoder's tokens; check a target instead")
        self._server = server
        self._token_texts = recording.token_texts
        self._reader = LogprobReader(recording.token_texts)
        # llama.cpp fails on a token that is only a part of a character, or leaves it out. A bias changes no logprob.
        plain_tokens = [token for token, text in recording.token_texts.items() if text.isascii() and text.isalpha()]
        self._one_plain_token: Json = {"max_tokens": 1, "logit_bias": dict.fromkeys(plain_tokens[:1], 100)}

    def __call__(self, reference: Trace, report: CaseReport) -> None:
        positions = self._follow(reference)
        tokens, rows = reference.token_ids(), token_rows(reference)
        steps = [divergence(index + 1, tokens[index], rows[index], own) for index, own in positions.items()]
        report.accuracy = report.mended_accuracy = mean_divergence(steps)
        report.gap = max(step.moved for step in steps)
        report.add_omission("{} tokens for which the server gave no logprobs", len(tokens) - len(steps))

        try:
            answer = self._ask_as_a_user(reference, {})
        except RefusedError as error:
            answer = self._ask_as_a_user(reference, self._one_plain_token)
            report.notes.append(f"only the first token of its own reply could be had, as {error}")
        choice = answer["choices"][0]
        text = choice["message"].get("content") if "message" in choice else choice["text"]
        report.is_equal = (text or "") == (reference.text or "")
        report.output = OutputComparison(texts=[reference.text, text], positions=token_positions(reference, steps))
        reply = self._reader.positions(answer)
        cause = self._check_prompt(reference, report, answer, reply, positions)
        if not (cause or report.notes):
            cause = _check_choices(reference, report, reply, positions, self._token_texts)
        report.causes += [cause] if cause else []

    def _follow(self, reference: Trace) -> dict[int, Position]:
        """The server's logprobs after each part of the reference's reply, by the index of the next token."""
        tokens = reference.token_ids()[: len(reference.steps)]
        usual_count = 1 if reference.request.get("temperature") else _TOKENS_AT_ONCE
        positions: dict[int, Position] = {}
        index = 0
        while index < len(tokens):
            found = self._continue(reference, tokens[:index], min(usual_count, len(tokens) - index))
            index += not found
            for position in found:
                positions[index] = position
                index += 1
                if position.token != tokens[index - 1]:
                    break
        return positions

    def _continue(self, reference: Trace, reply: list[int], count: int) -> list[Position]:
        body = {"prompt": reference.prompt_ids + reply, "max_tokens": count, "temperature": 0}
        body["logprobs"] = NUM_ALTERNATIVES
        with suppress(RefusedError):
            answer = self._post("/v1/completions", reference, body)
            positions = self._reader.positions(answer)
            if positions and len(positions) == answer.get("usage", {}).get("completion_tokens", len(positions)):
                return positions[:count]
        return self._reader.positions(self._post("/v1/completions", reference, body | self._one_plain_token))[:1]

    def _ask_as_a_user(self, reference: Trace, changes: Json) -> Json:
        request = reference.request
        body = {name: request[name] for name in _OPENAI_FIELDS if name in request}
        body |= {
            name: request[name] for name, idle in _OTHER_FIELDS.items() if name in request and request[name] not in idle
        }
        body |= changes
        if "tools" in body:
            body["tool_choice"] = request["tool_choice"]
        if "messages" in body:
            return self._post(
                "/v1/chat/completions", reference, {**body, "logprobs": True, "top_logprobs": NUM_ALTERNATIVES}
            )
        return self._post("/v1/completions", reference, {**body, "logprobs": NUM_ALTERNATIVES})

    def _post(self, path: str, reference: Trace, body: Json) -> Json:
        adapter = reference.request.get("lora")
        if adapter and (isinstance(adapter, list) or adapter["scale"] != 1):
            raise SetupError("a server is asked for an adapter by its name, so a case can have one, at a scale of 1")
        if adapter:
            body = {**body, "model": adapter["name"]}
        return self._server.post_first(path, body | _AS_IDS) or self._server.post(path, body)

    def _check_prompt(
        self, reference: Trace, report: CaseReport, answer: Json, reply: list[Position], positions: dict[int, Position]
    ) -> Cause | None:
        """The cause, if the server has made other tokens of the request than the reference did."""
        if isinstance(reference.request.get("prompt"), list):
            return None
        ids = self._prompt_tokens(reference)
        count = answer.get("usage", {}).get("prompt_tokens", len(reference.prompt_ids))
        if ids and ids != reference.prompt_ids and len(ids) == count:
            part = self._culprit(reference)
            culprit = f"the {_name_of(part)}"
            report.setup.append(prompt_difference(reference.prompt_ids, ids, self._token_texts, self._spell, culprit))
            return setup_cause(report.setup).model_copy(update={"part": part})
        if count != len(reference.prompt_ids):
            seen = f"the server reads {count} tokens, where the reference read {len(reference.prompt_ids)}"
        elif ids != reference.prompt_ids and reply and 0 in positions and _are_apart(reference, reply[0], positions[0]):
            seen = "the server's first token has other logprobs than it has after the recorded tokens"
        else:
            return None
        part = self._culprit(reference)
        return Cause(kind="setup", part=part, evidence=f"{seen}, so its {_name_of(part)} differs")

    def _prompt_tokens(self, reference: Trace) -> list[int] | None:
        """The tokens that the server makes of the request, if it has a route that shows them."""
        fields = {name: reference.request[name] for name in _TEMPLATE_FIELDS if name in reference.request}
        if not fields:
            return self._tokenize(reference.request["prompt"], adds_special_tokens=True)
        rendered = self._server.post_first("/apply-template", fields)  # llama.cpp's
        if rendered:
            return self._tokenize(rendered["prompt"], adds_special_tokens=True)
        return (self._server.post_first("/tokenize", fields) or {}).get("tokens")

    def _tokenize(self, text: str, adds_special_tokens: bool) -> list[int] | None:
        of_vllm = {"prompt": text, "add_special_tokens": adds_special_tokens}
        of_llama_cpp = {"content": text, "add_special": adds_special_tokens}
        return (self._server.post_first("/tokenize", of_vllm | of_llama_cpp, of_vllm) or {}).get("tokens")

    def _culprit(self, reference: Trace) -> Part | None:
        """If the server makes the right tokens of the reference's rendered prompt, its template is at fault."""
        if "messages" not in reference.request:
            return "tokenizer"
        ids = self._tokenize(reference.prompt_text or "", adds_special_tokens=False)
        if ids:
            return "template" if ids == reference.prompt_ids else "tokenizer"
        with suppress(RefusedError):
            answer = self._post("/v1/completions", reference, {"prompt": reference.prompt_text, "max_tokens": 1})
            if answer.get("usage", {}).get("prompt_tokens") == len(reference.prompt_ids):
                return "template"
        return None

    def _spell(self, ids: list[int]) -> str:
        answer = self._server.post_first("/detokenize", {"tokens": ids}) or {}
        known = "".join(self._token_texts.get(token, "\ufffd") for token in ids)
        return answer.get("prompt") or answer.get("content") or known


def _name_of(part: Part | None) -> str:
    return {"template": "chat template", "tokenizer": "tokenizer"}.get(part or "", "chat template or tokenizer")


def _are_apart(reference: Trace, first: Position, second: Position) -> bool:
    """Whether two of the server's answers for the first token are further from each other than rounding makes them."""
    row = token_rows(reference)[0]
    asked, followed = (divergence(1, -1, row, position).kl for position in (first, second))
    return asked > _OTHER_PROMPT_KL + 4 * followed


def _check_choices(
    reference: Trace,
    report: CaseReport,
    reply: list[Position],
    positions: dict[int, Position],
    token_texts: dict[int, str],
) -> Cause | None:
    """The cause, if a greedy reply leaves the reference's for a token that the server's own model does not favour."""
    if reference.request.get("temperature"):
        report.not_checked.append("the server's sampler, as its noise is its own; --temperature 0 compares the replies")
        return None
    tokens = reference.token_ids()
    index = first_difference(tokens, [position.token or 0 for position in reply])
    if report.is_equal or index is None or index >= min(len(tokens), len(reply)):
        return None
    own = positions.get(index)
    other = reply[index].token
    is_aligned = "\ufffd" not in "".join(token_texts.get(token, "") for token in tokens[: index + 1])
    if own is None or other is None or not is_aligned or has_filter_or_penalty(reference.request):
        return None
    lead = own.logprobs.get(tokens[index], own.floor) - own.logprobs.get(other, own.floor)
    report.output.first_other_token = index + 1
    report.output.near_tie = bool(abs(lead) <= _CLEAR_LEAD)
    if lead <= _CLEAR_LEAD:
        return None
    seen = f"at temperature 0 the server picks another token {index + 1}, though its model favours the reference's"
    return Cause(kind="setup", part="sampler", step=index + 1, evidence=f"{seen}; it may add a penalty of its own")
