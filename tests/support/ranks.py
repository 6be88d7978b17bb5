"""Real ranks that stay up from one model to the next, so that a test need not wait for processes to start."""

from contextlib import ExitStack, suppress
from functools import partial

import torch
import transformers

from omni_core import InvalidRequestError, Omni, SetupError
from omni_core.model_files.unmapped import _Slice
from omni_core.ranks.group import Ranks, set_current_ranks
from omni_core.sdk import current_ranks, local_ranks, switched


class RankPool:
    """This process and some followers. Outside `run`, engines of this process are on their own as usual."""

    def __init__(self, count):
        self.count = count
        self._cleanup = ExitStack()
        self._ranks = None

    def run(self, function, *args, **kwargs):
        """Call a function on every rank, and return what it gives on this one."""
        self._ranks = self._ranks or self._cleanup.enter_context(local_ranks(self.count, _serve))
        set_current_ranks(self._ranks)
        try:
            return _next_call(partial(function, *args, **kwargs))()
        except Exception as error:
            if not isinstance(
                error, SetupError | InvalidRequestError
            ):  # a refusal comes on every rank, and leaves them in step
                self.close()
            raise
        finally:
            set_current_ranks(Ranks())

    def results(self, model, requests, **settings):
        """The results of one call, which every rank's engine admits whole before its first step."""
        return self.run(_results, model, requests, {"platform": "cpu", **settings})

    def close(self):
        self._ranks = None
        self._cleanup.close()


def _next_call(call=None):
    return current_ranks().exchange("the next test", call)[0]


def _serve():
    transformers.logging.set_verbosity_error()
    while True:
        call = _next_call()
        with suppress(SetupError, InvalidRequestError):
            call()


def _results(model, requests, settings):
    with Omni(model, **settings) as omni:
        return omni.generate(requests)


def bytes_read(model, **settings):
    """How much of a model's weights this rank reads from their file."""
    sizes = []
    read = _Slice.__getitem__

    def read_and_count(stored, index):
        tensor = read(stored, index)
        sizes.append(tensor.nbytes)
        return tensor

    with switched(_Slice, __getitem__=read_and_count), Omni(model, max_num_seqs=1, **settings):
        return sum(sizes)


def launches_of_a_step(model, **settings):
    """The graphs and the single kernels that this rank's `sim` launches for each further token of a reply."""
    counts = []
    with Omni(model, platform="sim", max_num_seqs=1, enable_prefix_caching=False, **settings) as omni:
        for max_tokens in (4, 4, 5):
            torch.sim.reset_counters()
            omni.chat("Hi", max_tokens=max_tokens, temperature=0, ignore_eos=True)
            counts.append(torch.sim.counters())
    _, shorter, longer = counts
    return longer.graph_launches - shorter.graph_launches, longer.kernel_launches - shorter.kernel_launches
