"""Engines whose chat runners are in this process, so that a test can look at their pages."""

from unittest import mock

from omni_core import Engine
from omni_transformers.chat.launcher import _Launch
from support.toy import ToyPlugin

LAYER_BYTES = 2 * 2 * 16 * 4  # of one token in a tiny model: keys and values, heads, size, float32
WINDOWED = {
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "tie_word_embeddings": False,
}


class OpenEngine:
    """An engine of some stages and replicas, with its runners."""

    def __init__(self, model, stages=1, replicas=1, plugins=(), **settings):
        plugin = ToyPlugin(stages, replicas)
        self.engine = Engine(model, plugins=[plugin, *plugins], distributed_executor_backend="staged", **settings)
        [self.executor] = plugin.executors
        self.runners = [worker.runner for workers in self.executor.workers for worker in workers]
        self.num_suspended = 0
        release = self.executor.release

        def counting_release(replica, message):
            self.num_suspended += message.keep_state
            release(replica, message)

        self.executor.release = counting_release
        self.num_launched_ahead = 0
        self._waits_until_failure = None
        for runner in self.runners:
            if runner._launcher:
                self._watch(runner._launcher)

    def fail_a_wait(self, num_skipped):
        """Make a later step of several jobs raise as it waits for its tokens, as a kernel's error would."""
        self._waits_until_failure = num_skipped

    def _watch(self, launcher):
        launch_ahead = launcher._launch_ahead
        sample = launcher.sample

        def counting_launch(*arguments):
            launch_ahead(*arguments)
            self.num_launched_ahead += bool(launcher._ahead)

        def failing_sample(output, may_run_ahead):
            if self._waits_until_failure is None or len(output.spans) < 2:  # one that failed alone is not retried
                return sample(output, may_run_ahead)
            self._waits_until_failure -= 1
            if self._waits_until_failure >= 0:
                return sample(output, may_run_ahead)
            self._waits_until_failure = None
            with mock.patch.object(_Launch, "wait", side_effect=RuntimeError("a kernel failed")):
                return sample(output, may_run_ahead)

        launcher._launch_ahead = counting_launch
        launcher.sample = failing_sample

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.engine.close()

    @property
    def block_tables(self):
        return [tables for runner in self.runners for tables in runner._decoder.packed.paged_cache.tables]

    def pages_in_use(self):
        return sum(int((tables.pool.num_users > 0).sum()) for tables in self.block_tables)

    def check_pages(self):
        """Every page and slot is counted for just the running jobs that list it, or else is idle or free."""
        running = {job.ticket for job in self.engine.scheduler.running}
        for tables in self.block_tables:
            pool = tables.pool
            users = [0] * pool.num_pages
            for table in tables._tables.values():
                for page in [*table.pages, *table.found.values()]:
                    users[page] += 1
            assert set(tables._tables) <= running
            assert users == pool.num_users.tolist()
            unused = [page for page, count in enumerate(users) if count == 0]
            assert sorted([*pool._free, *pool._idle]) == unused
            assert not set(pool._free) & set(pool._pages_by_key.values())
        for runner in self.runners:
            assert set(runner._sequences) <= running
            states = runner._decoder.packed.paged_cache.states
            if states:
                held = [
                    slot for own in states._holdings.values() for slot in (*own.slots.values(), *own.found.values())
                ]
                assert set(states._holdings) <= running
                assert [held.count(slot) for slot in range(states.pool.num_pages)] == states.pool.num_users.tolist()
                assert sorted({*states.pool._free, *states.pool._idle, *held}) == list(range(states.pool.num_pages))
