"""Under any order of arrivals, aborts and failures in a small cache, each reply is its solo run's and no page leaks."""

from functools import cache, partial

import pytest
from hypothesis import HealthCheck, seed, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from omni_core import Omni, Progress
from support.paged import LAYER_BYTES, OpenEngine

CACHE_TOKENS = 128
OPENINGS = ["The river under the old bridge runs cold. ", "The river under the old mill is slow. ", "Why? "]
OPTIONS = [
    {},
    {"top_p": 0.9, "top_k": 20},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
    {"stop_token_ids": list(range(0, 259, 9)), "min_tokens": 1},  # so that it stops while its next step is under way
    {"stop": ["e", "A"]},
]
REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.builds(str.__add__, st.sampled_from(OPENINGS), st.sampled_from(["", "And then it ran dry. "])),
        "max_tokens": st.sampled_from([1, 18, 40]),
        "temperature": st.sampled_from([0, 1]),
        "generator_device": st.sampled_from(["host", "portable"]),
        "options": st.sampled_from(range(len(OPTIONS))),
        "n": st.sampled_from([1, 1, 2]),
    }
)
FIELDS = {"seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def solo_output():
    """Each output of a request, when it runs alone on the CPU with no graph and no cached prompt."""
    engines = {}

    @cache
    def output(model, index, options, **request):
        if model not in engines:
            engines[model] = Omni(model, platform="cpu", enable_prefix_caching=False, enforce_eager=True)
        fields = FIELDS | OPTIONS[options] | {"seed": FIELDS["seed"] + index}
        return engines[model].chat(request | {"n": 1}, **fields)[0].outputs[0]

    yield output
    for omni in engines.values():
        omni.close()


@seed(0)
class CacheMachine(RuleBasedStateMachine):
    def __init__(self, opened, expected, seen):
        super().__init__()
        self.opened, self.engine, self.expected, self.seen = opened, opened.engine, expected, seen
        self.live, self.streamed = {}, {}

    @rule(requests=st.lists(REQUESTS, min_size=1, max_size=3))
    def add(self, requests):
        inputs = [request | OPTIONS[request["options"]] for request in requests]
        for fields in inputs:
            del fields["options"]
        call = self.engine.new_call(inputs, FIELDS)
        call.prepare()
        for state, request in zip(call.requests, requests, strict=True):
            self.live[state.request_id] = request
        self.engine.admit(call, self.listen, progress=True)

    def listen(self, event):
        """This runs under the engine's lock, so it only collects."""
        if isinstance(event, Progress):
            self.streamed.setdefault((event.request_id, event.index), []).append(event.text)
        else:
            self.seen.setdefault("results", []).append((self.live.pop(event.request_id), event, self.streamed))

    @rule(place=st.integers(0, 5))
    def abort(self, place):
        self.engine.abort(list(self.live)[place : place + 1])

    @rule(stage=st.integers(0, 1))
    def fail_a_batch_after_its_work(self, stage):
        runner = self.opened.runners[stage % len(self.opened.runners)]

        def fail_once(batch):
            del runner.step
            answer = runner.step(batch)
            if len(batch.work) > 1:  # a request that failed alone would not be retried
                raise RuntimeError("a kernel failed")
            return answer

        runner.step = fail_once

    @rule(num_skipped=st.integers(0, 2))
    def fail_a_wait_for_the_device(self, num_skipped):
        """On an accelerator, the next step has been launched by then."""
        self.opened.fail_a_wait(num_skipped)

    @rule(times=st.integers(1, 12))
    def step(self, times):
        for _ in range(times):
            self.engine.step()

    @invariant()
    def no_page_is_lost(self):
        self.opened.check_pages()

    def teardown(self):
        while self.live:
            self.engine.step()
        assert self.opened.pages_in_use() == 0
        for request, result, streamed in self.seen.pop("results", []):
            assert result.finish_reason != "error", result.error
            for index, output in enumerate(result.outputs):
                solo = self.expected(index, **request)
                assert (output.token_ids, output.finish_reason) == (solo.token_ids, solo.finish_reason)
                assert "".join(streamed[result.request_id, index]) == output.text == solo.text
                self.seen["cached_tokens"].append(output.cached_tokens)


def crowd_the_cache(machine):
    """A fixed run that suspends, hits and evicts, since a few random ones may not."""
    fields = {"max_tokens": 40, "temperature": 1, "generator_device": "host", "n": 2, "options": 0}
    bridge, mill, short = ({"prompt": opening, **fields} for opening in OPENINGS)
    for requests in ([bridge], [short, short], [mill], [short, short], [bridge]):
        machine.add(requests)
        while machine.live:
            machine.step(1)
            machine.no_page_is_lost()
    machine.teardown()


@pytest.mark.parametrize(
    ("model", "platform", "stages", "examples"),
    [
        *(("llama", "cpu", 1, 12), ("windowed", "cpu", 1, 12), ("windowed", "cpu", 2, 12), ("llama", "sim", 2, 7)),
        *(("llama", "sim", 1, 20), ("windowed", "sim", 1, 20)),  # these two launch each step ahead
    ],
)
def test_replies_are_their_solo_runs(model, platform, stages, examples, request, solo_output):
    folder = request.getfixturevalue(model)
    seen = {"cached_tokens": []}
    memory = CACHE_TOKENS * LAYER_BYTES * (3 if stages == 1 else 2)
    limits = {"kv_cache_memory_bytes": memory, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    with OpenEngine(folder, stages, platform=platform, **limits) as opened:
        new_machine = partial(CacheMachine, opened, partial(solo_output, folder), seen)
        crowd_the_cache(new_machine())
        assert opened.num_suspended > 0
        assert seen["cached_tokens"][1] > 0
        assert seen["cached_tokens"][-2] == 0  # this prompt was the first too, so its pages were evicted
        if (platform, stages) == ("sim", 1):
            assert opened.num_launched_ahead > 100
        run_state_machine_as_test(
            new_machine,
            settings=settings(
                max_examples=examples,
                stateful_step_count=12,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
