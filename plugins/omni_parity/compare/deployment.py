"""Checks the ways in which a deployed model runs besides the one that was recorded: alone, eagerly and uncached.

Each way is compared with the candidate's own plain run, so a difference belongs to that way and to nothing else.
"""

from typing import NamedTuple
from uuid import uuid4

from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare.causes import Evidence
from omni_parity.compare.measures.arrays import describe_excess
from omni_parity.compare.measures.metrics import first_difference, step_errors
from omni_parity.compare.measures.outputs import are_equal_outputs, output_gap
from omni_parity.compare.measures.replies import add_first_other_token
from omni_parity.compare.measures.steps import FREE_RUN_MARGIN
from omni_parity.compare.runs import CaseRuns, Replay
from omni_parity.ops.jitter import coarsest_epsilon, is_half_precision, rounding_error
from omni_parity.report.schema import Cause, OutputComparison, Part

# In half precision, jitter far overstates what a change of kernel does. So a way may be off by this many times the
# candidate's own distance from a more precise reference.
_OWN_ERROR_MARGIN = 4
_TIE_MARGIN = 100  # times one rounding error, by which two of its own runs may differ in their logits
_TOKENS_AFTER_PREFILL = 3
_CHANGED_PLACES = (0, 15)  # the two ends of a usual first page


class _Way(NamedTuple):
    part: Part
    description: str
    trace: Trace
    first_step: int = 0  # of the recorded steps, the index of the one that this run begins with


def check_deployment(runs: CaseRuns, deployed: Trace, alone: Trace, batched: Trace | None, evidence: Evidence) -> None:
    """Add a cause for the first way that is wrong. `batched` is the case's output among the others of its set."""
    if evidence.causes or deployed.failure or alone.failure:
        return
    if runs.kind == CHAT:
        cause = _check_reply(runs, alone, evidence) or _check_sampling_in_a_batch(runs, deployed)
    else:
        cause = _check_output(runs, deployed, batched or _output_among_neighbours(runs))
    if cause:
        evidence.causes.append(cause)


def _check_output(runs: CaseRuns, alone: Trace, batched: Trace) -> Cause | None:
    if are_equal_outputs(runs.kind, alone, batched):
        return None
    if batched.failure:
        return Cause(kind="kernel", part="batch", evidence=f"it runs alone, and fails in a batch: {batched.failure}")
    error = rounding_error(runs.epsilon)
    # With the case itself in the place of a jittered run, it gets the least tolerance. That is often enough.
    if not describe_excess(runs.candidate.kind, alone, batched, alone, FREE_RUN_MARGIN, error):
        return None
    excess = describe_excess(
        runs.candidate.kind, alone, batched, runs.jittered, FREE_RUN_MARGIN, error, runs.is_checked_inside
    )
    if not excess or not are_equal_outputs(runs.kind, alone, runs.run_as_deployed("as deployed, again")):
        return None
    cause = Cause(kind="kernel", part="batch", evidence=f"in a batch, {excess}; alone it is right")
    cause.add_proof(max(runs.output_gap(batched), output_gap(runs.kind, alone, batched)), runs.output_gap(alone))
    return cause


def _output_among_neighbours(runs: CaseRuns) -> Trace:
    reference = runs.reference
    changes: list[dict[str, object]] = [{}]
    if runs.kind == EMBEDDING and reference.prompt_ids:
        changes = [{"input": ids, "prompt_name": None} for ids in _other_prompts(reference.prompt_ids)]
    elif isinstance(reference.request.get("seed"), int):
        changes = [{"seed": reference.request["seed"] ^ 1}]
    first, *others = [runs.replay(None, **fields) for fields in changes]
    return runs.candidate.replay_together([first, runs.replay(None), *others], "in a batch")[1]


def _check_reply(runs: CaseRuns, alone: Trace, evidence: Evidence) -> Cause | None:
    reference = runs.reference
    if not (reference.steps and reference.prompt_ids):
        return None
    plain = runs.run("eagerly", without_compiler=True, tokens=reference.token_ids())
    own_error = min(max(step_errors(reference, trace)) for trace in (plain, alone))
    ways = [_Way("graphs", "when its steps are replayed as graphs or compiled", alone), _in_a_batch(runs)]
    # Pictures could not be given beside the prompt's tokens, and an encoder-decoder caches no prompt.
    if not (_has_pictures(reference) or reference.num_beams):
        ways += _from_the_cache(runs)
        if not any(way.trace.cached_tokens for way in ways):
            evidence.not_checked.append("cached prompts, as none was found in the cache")

    for way in ways:
        if way.trace.failure:
            return Cause(kind="kernel", part=way.part, evidence=f"{way.description}, it fails: {way.trace.failure}")
        errors = _errors_from(plain, way)
        limit = _limit(runs, plain, own_error, max(errors, default=0))
        wrong = [(step, error) for step, error in enumerate(errors, way.first_step + 1) if error > limit]
        if wrong:
            step, error = wrong[0]
            seen = f"{way.description}, the logits are off by {error:.1e}, where rounding allows {limit:.1e}"
            cause = Cause(kind="kernel", part=way.part, step=step, evidence=f"{seen}; the plain run is right")
            cause.add_proof(max(_errors_from(reference, way)), max(step_errors(reference, plain)))
            return cause
    return None


def _errors_from(whole: Trace, way: _Way) -> list[float]:
    same_steps = whole.steps[way.first_step : way.first_step + len(way.trace.steps)]
    return step_errors(whole.model_copy(update={"steps": same_steps}), way.trace)


def _limit(runs: CaseRuns, plain: Trace, own_error: float, largest_error: float) -> float:
    """How far a way may be from the plain run. The run with jitter is made only if `largest_error` calls for it."""
    if runs.candidate.is_bit_exact:
        return 0
    epsilon = coarsest_epsilon(runs.candidate.dtype)
    least = FREE_RUN_MARGIN * rounding_error(epsilon)
    if is_half_precision(epsilon) and epsilon > coarsest_epsilon(runs.reference_dtype):
        return max(least, _OWN_ERROR_MARGIN * own_error)
    if largest_error <= least or runs.jittered.failure:
        return least
    margin = _OWN_ERROR_MARGIN if is_half_precision(epsilon) else FREE_RUN_MARGIN
    return max(least, margin * max(step_errors(plain, runs.jittered)))


def _in_a_batch(runs: CaseRuns) -> _Way:
    own = runs.replay(runs.options(tokens=runs.reference.token_ids()))
    return _Way("batch", "in a batch", _between_neighbours(runs, own))


def _between_neighbours(runs: CaseRuns, own: Replay) -> Trace:
    """Run a reply between a shorter and a longer sequence, which sample in other ways and have no adapter."""
    prompt, tokens = runs.reference.prompt_ids, runs.reference.token_ids()
    shorter, same_length = _other_prompts(prompt)
    num_more = 0 if runs.reference.num_beams else len(tokens) // 2  # an encoder has a limit of its own
    first = _neighbour(runs, shorter, len(tokens), temperature=1.7, top_k=5, repetition_penalty=1.3)
    last = _neighbour(runs, same_length + tokens[:num_more], len(tokens) - num_more, temperature=0, presence_penalty=1)
    return runs.candidate.replay_together([first, own, last], "in a batch")[1]


def _check_sampling_in_a_batch(runs: CaseRuns, deployed: Trace) -> Cause | None:
    """The logits in a batch are right, so only a near-tie may give the reply other tokens there."""
    if not (runs.reference.steps and runs.reference.prompt_ids) or runs.reference.num_beams > 1:
        return None
    batched = _between_neighbours(runs, runs.replay(None))
    index = first_difference(deployed.token_ids(), batched.token_ids())
    if index is None or _may_be_a_tie(runs, deployed, batched, index):
        return None
    seen = f"in a batch, the sampler picks another token {index + 1}, which is no near-tie"
    return Cause(kind="kernel", part="batch", step=index + 1, evidence=f"{batched.failure or seen}; alone it is right")


def _may_be_a_tie(runs: CaseRuns, plain: Trace, other: Trace, index: int) -> bool:
    """Whether rounding could explain that two of the candidate's replies part at a token."""
    own = runs.run("step by step", reference=None, tokens=None, kept_step=index)
    if own.token_ids()[: index + 1] != plain.token_ids()[: index + 1]:
        return True  # it does not even repeat itself
    own.request = runs.reference.request
    race = OutputComparison()
    add_first_other_token(race, own, other, own, [_tie_tolerance(runs)] * len(own.steps))
    return race.margin is not None and not (race.near_tie is False and race.is_far_from_tie)


def _tie_tolerance(runs: CaseRuns) -> float:
    return 0 if runs.candidate.is_bit_exact else _TIE_MARGIN * rounding_error(coarsest_epsilon(runs.candidate.dtype))


def _from_the_cache(runs: CaseRuns) -> list[_Way]:
    """The reply's second half after a fresh prefill of all before it, and the reply again from cached pages.

    The cache also holds pages that the reply must not take: of its prompt with one token changed, and of its prompt
    without the adapter.
    """
    reference = runs.reference
    prompt, tokens = reference.prompt_ids, reference.token_ids()
    salt = uuid4().hex

    def continued(start: int, count: int, label: str, cache_salt: str) -> Trace:
        forced = tokens[start : start + count]
        fields = {**_plain_fields(prompt + tokens[:start], len(forced)), "cache_salt": cache_salt}
        [trace] = runs.candidate.replay_together([runs.replay(runs.options(tokens=forced), **fields)], label)
        return trace

    middle, last = len(tokens) // 2, len(tokens) - 1
    prefilled = continued(middle, _TOKENS_AFTER_PREFILL, "by prefill", uuid4().hex)
    similar = [[token ^ (index == changed) for index, token in enumerate(prompt)] for changed in _CHANGED_PLACES]
    decoys = [_neighbour(runs, ids, 1, cache_salt=salt, keeps_adapter=True) for ids in similar if ids != prompt]
    if reference.request.get("lora"):
        decoys.append(_neighbour(runs, prompt, 1, cache_salt=salt))
    runs.candidate.replay_together(decoys, "filling the cache")
    return [
        _Way("prefill", "when the reply's first half is read as a prompt", prefilled, middle),
        _Way("cache", "after a similar prompt has been cached", continued(0, len(tokens), "after others", salt)),
        _Way("cache", "with its prompt from the cache", continued(0, _TOKENS_AFTER_PREFILL, "cached", salt)),
        _Way("cache", "with its prompt and reply from the cache", continued(last, 1, "cached", salt), last),
    ]


def _neighbour(
    runs: CaseRuns, prompt: list[int], num_tokens: int, keeps_adapter: bool = False, **fields: object
) -> Replay:
    adapter = {} if keeps_adapter else {"lora": None}
    return runs.replay(None, **_plain_fields(prompt, num_tokens), **adapter, **fields)


def _plain_fields(prompt: list[int], num_tokens: int) -> dict[str, object]:
    """The changes that make a request continue these tokens for so long, whatever shapes or ends its reply."""
    unset = ("messages", "chat_template_kwargs", "tools", "response_format", "structured_outputs", "reasoning_effort")
    return {
        **dict.fromkeys((*unset, "stop", "stop_token_ids", "prompt_logprobs")),
        **{"tool_choice": "auto", "min_tokens": 0, "echo": False, "ignore_eos": True},
        **{"prompt": prompt, "max_tokens": num_tokens},
    }


def _other_prompts(ids: list[int]) -> list[list[int]]:
    """Two prompts that fit wherever this one does. One has half its length."""
    return [ids[len(ids) // 2 :], ids[::-1]]


def _has_pictures(trace: Trace) -> bool:
    contents = [message.get("content") for message in trace.request.get("messages") or ()]
    return any(part.get("type") != "text" for content in contents if isinstance(content, list) for part in content)


def check_graph_sampler(runs: CaseRuns, deployed: Trace, watched: Trace, evidence: Evidence) -> None:
    """Watched, a reply is sampled outside the graphs, from the same logits. So it must have the deployed tokens."""
    index = first_difference(deployed.token_ids(), watched.token_ids())
    if evidence.causes or index is None or watched.failure:
        return
    # A device whose sums change their order from run to run may break a near-tie either way.
    is_repeatable = runs.run_as_deployed("as deployed, again").token_ids() == deployed.token_ids()
    if not is_repeatable and _may_be_a_tie(runs, watched, deployed, index):
        return
    seen = f"as deployed, the reply has another token {index + 1} than when parity reads the logits before each token"
    if deployed.failure:
        seen = f"the reply fails only as deployed, when parity does not read its logits ({deployed.failure})"
    reason = "an accelerator then samples inside its graphs, and launches each step ahead"
    cause = Cause(
        kind="kernel", part="graphs", step=None if deployed.failure else index + 1, evidence=f"{seen}; {reason}"
    )
    cause.add_proof(runs.output_gap(deployed), runs.output_gap(watched))
    evidence.causes.append(cause)
