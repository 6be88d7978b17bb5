"""Real ranks that stay up from one model to the next, so that a test need not wait for processes to start."""

from contextlib import ExitStack, suppress
from functools import partial

import transformers

from omni_core import Omni, SetupError
from omni_core.ranks.group import Ranks, set_current_ranks
from omni_core.sdk import current_ranks, local_ranks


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
            if not isinstance(error, SetupError):  # a refusal comes on every rank, and leaves them in step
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
        with suppress(SetupError):
            call()


def _results(model, requests, settings):
    with Omni(model, **settings) as omni:
        return omni.generate(requests)
