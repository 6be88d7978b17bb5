"""The KV cache grows with a reply, suspends replies when it is full, and frees what a window has passed."""

import gc

import pytest
import torch

import omni_core
from omni_core import Omni, SetupError
from omni_sim import backend
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.paged import LAYER_BYTES, WINDOWED, OpenEngine
from support.texts import Stock

TOKEN_BYTES = 3 * LAYER_BYTES
PROMPTS = [{"prompt": f"{letter} is for " * 2, "seed": seed} for seed, letter in enumerate("abcdef")]
FIELDS = {"max_tokens": 70, "ignore_eos": True}


def test_requests_without_max_tokens_start_together_in_a_cache_of_one_context(llama):
    with OpenEngine(llama, platform="cpu", kv_cache_memory_bytes=256 * TOKEN_BYTES) as opened:
        opened.engine.add([{"prompt": letter} for letter in "abcdefg"], ignore_eos=True)
        opened.engine.step()
        assert len(opened.engine.scheduler.running) == 7
        assert opened.pages_in_use() == 7


@pytest.mark.parametrize(("kind", "caching"), [("llama", True), ("llama", False), ("bloom", True)])
def test_a_suspended_stream_goes_on_with_its_tokens_and_its_noise(kind, caching, platform, tmp_path):
    folder = save_language_model(kind, tmp_path)
    stock = Stock(folder)
    token_bytes = TOKEN_BYTES * (2 if kind == "bloom" else 1)
    limits = {"kv_cache_memory_bytes": 144 * token_bytes, "enable_prefix_caching": caching}
    with OpenEngine(folder, platform=platform, **limits) as opened:
        events = []
        call = opened.engine.new_call(PROMPTS[:3], FIELDS)
        call.prepare()
        opened.engine.admit(call, events.append, progress=True)
        while opened.engine.has_unfinished():
            opened.engine.step()
    assert opened.num_suspended > 0
    for state, request in zip(call.requests, PROMPTS, strict=False):
        *steps, result = [event for event in events if event.request_id == state.request_id]
        torch.manual_seed(request["seed"])
        ids = torch.tensor([stock.tokenizer.encode(request["prompt"])])
        expected = stock.model.generate(ids, max_new_tokens=70, do_sample=True, top_k=0, eos_token_id=-1)
        assert result.token_ids == expected[0, -70:].tolist()
        assert [step.done for step in steps] == list(range(1, 71))
        assert "".join(step.text for step in steps) == result.text
        assert result.outputs[0].cached_tokens == 0  # finding its own pages again is no hit


def test_replies_are_suspended_on_two_stages_in_processes(llama):
    with Omni(llama, platform="cpu", enable_prefix_caching=False) as omni:
        expected = [result.token_ids for result in omni.chat(PROMPTS, **FIELDS)]
    settings = {"distributed_executor_backend": "process", "pipeline_parallel_size": 2}
    with Omni(llama, platform="cpu", kv_cache_memory_bytes=128 * 2 * LAYER_BYTES, **settings) as omni:
        shortages = []
        cache_full = omni.engine.scheduler.cache_full
        omni.engine.scheduler.cache_full = lambda jobs: (shortages.append(jobs), cache_full(jobs))
        assert [result.token_ids for result in omni.chat(PROMPTS, **FIELDS)] == expected
        first, second = (omni.chat({"prompt": "x" * 50}, max_tokens=3, temperature=0)[0] for _ in range(2))
    assert shortages
    assert (second.token_ids, second.outputs[0].cached_tokens) == (first.token_ids, 48)


def test_deterministic_keeps_its_bits_through_hits_and_suspensions(platform, tmp_path):
    folder = save_language_model("llama", tmp_path, max_position_embeddings=512)
    opening = [3 + index * 7 % 250 for index in range(260)]
    requests = [{"prompt": opening + [9 + index] * 11 * index, "seed": index} for index in range(3)]
    fields = {"max_tokens": 30, "ignore_eos": True, "logprobs": 2}
    with Omni(folder, platform=platform, deterministic=True, enable_prefix_caching=False) as omni:
        expected = [omni.chat(request, **fields)[0].logprobs for request in requests]
    with OpenEngine(folder, platform=platform, deterministic=True, kv_cache_memory_bytes=320 * TOKEN_BYTES) as opened:
        opened.engine.scheduler._caches[0]._size = 10_000  # so that all start, and only the runner finds it full
        ids = opened.engine.add(requests, **fields)
        results = drain(opened.engine)
    assert [results[name].logprobs for name in ids] == expected
    assert sorted(results[name].outputs[0].cached_tokens for name in ids) == [0, 256, 256]
    assert opened.num_suspended > 0


def test_a_streamed_long_list_makes_room_for_a_new_call(llama):
    with OpenEngine(llama, platform="cpu", kv_cache_memory_bytes=160 * TOKEN_BYTES) as opened:
        engine = opened.engine
        ended = []
        call = engine.new_call(PROMPTS, {"max_tokens": 100, "ignore_eos": True})
        call.prepare()
        engine.admit(call, lambda event: isinstance(event, omni_core.Result) and ended.append(event), progress=True)
        for _ in range(20):
            engine.step()
        [short] = engine.add({"prompt": "z" * 40}, max_tokens=3)
        assert [result.request_id for _ in range(5) for result in engine.step()] == [short]
        assert ended == []
        drain(engine)
    assert [len(result.token_ids) for result in ended] == [100] * len(PROMPTS)


def test_a_scheduler_that_knows_nothing_of_growth_never_overfills_the_cache(llama):
    class OneReplica(omni_core.SchedulerInterface):
        name = "reserving"
        waiting = running = None

        def __init__(self, limits):
            super().__init__(limits)
            self.waiting, self.running = [], []

        def schedule(self, free_replicas):
            room = self.limits.cache_tokens - sum(job.cost.cache_tokens for job in self.running)
            while self.waiting and self.waiting[0].cost.cache_tokens <= room:
                room -= self.waiting[0].cost.cache_tokens
                self.running.append(self.waiting.pop(0))
            for job in self.running:
                job.replica, job.span = 0, job.pending_tokens
            return list(self.running) if free_replicas else []

        def add(self, jobs):
            self.waiting += jobs

        def advance(self, job, position):
            job.position = position

        def remove(self, job):
            self.running.remove(job)

        check_room = split = reset_batch_limits = restart = lambda *arguments: None

    class Plugin:
        OMNI_INTERFACE = 2

        @omni_core.hookimpl
        def omni_schedulers(self):
            return [OneReplica]

    limits = {"scheduler": "reserving", "kv_cache_memory_bytes": 112 * TOKEN_BYTES}
    with Omni(llama, platform="cpu", plugins=[Plugin()], **limits) as omni:
        results = omni.chat(PROMPTS, max_tokens=17, ignore_eos=True)  # 35 tokens each, which take three pages
    assert [len(result.token_ids) for result in results] == [17] * len(PROMPTS)


def test_layers_with_a_window_free_their_past(windowed, platform):
    with OpenEngine(windowed, platform=platform, max_num_batched_tokens=32) as opened:
        [name] = opened.engine.add({"prompt": "a river " * 25}, max_tokens=30, temperature=0, ignore_eos=True)
        for _ in range(20):
            opened.engine.step()
        in_use = {tables._keys_before: (tables.pool.num_users > 0).sum() for tables in opened.block_tables}
        result = drain(opened.engine)[name]
    assert in_use == {None: 14, WINDOWED["sliding_window"] - 1: 2}
    stock = Stock(windowed)
    ids = torch.tensor([stock.tokenizer.encode("a river " * 25)])
    assert result.token_ids == stock.model.generate(ids, max_new_tokens=30, eos_token_id=-1)[0, -30:].tolist()


def test_the_memory_that_windows_save_holds_more_tokens(tmp_path):
    folder = save_language_model("gemma3_text", tmp_path, **WINDOWED, max_position_embeddings=8192)
    with Omni(folder, platform="cpu", max_num_seqs=2, kv_cache_memory_bytes=2000 * TOKEN_BYTES) as omni:
        assert omni.engine.limits.cache_tokens > 4500
        assert omni.chat({"prompt": [7] * 4400}, max_tokens=2, ignore_eos=True)[0].finish_reason == "length"


def test_gpu_memory_utilization_leaves_room_for_the_largest_step(tmp_path):
    folder = save_language_model("llama", tmp_path, max_position_embeddings=4096)
    gc.collect()
    taken = backend.driver.memory_allocated(0)  # by other tests
    total = taken + 32 * 2**20
    allowed = taken + 24 * 2**20
    settings = {"platform": "sim", "sim_memory": total, "max_num_batched_tokens": 1024}
    with Omni(folder, gpu_memory_utilization=allowed / total, **settings) as omni:
        idle = torch.sim.memory_allocated(0)
        torch.sim.reset_peak_memory_stats(0)
        omni.chat([{"prompt": [5 + index] * 512} for index in range(4)], max_tokens=2, top_p=0.9)
        peak = torch.sim.max_memory_allocated(0)
    assert allowed - 8 * 2**20 < idle < peak <= allowed
    with pytest.raises(SetupError, match=r"gpu_memory_utilization=0.05 allows .*nothing is left"):
        Omni(folder, gpu_memory_utilization=0.05, **settings | {"sim_memory": total + 32 * 2**20})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpu_memory_utilization": 0.5}, "cannot be used, as the CPU shares"),
        ({"gpu_memory_utilization": 0.5, "kv_cache_memory_bytes": "1GiB"}, "set only one"),
        ({"gpu_memory_utilization": 90}, "less than or equal to 1"),
        ({"compile": True, "enforce_eager": True}, "set only one"),
        ({"device_graphs": True, "enforce_eager": True}, "set only one"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, cause, llama):
    with pytest.raises(SetupError, match=cause):
        Omni(llama, platform="cpu", **settings)
