"""Tries a grammar before a reply is held to it.

llguidance cannot be interrupted, and a short schema can keep it busy for minutes. So this file is also a program, which
compiles the grammar on its standard input under limits on time and memory. It imports nothing else of the project.
"""

from __future__ import annotations

import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_SECONDS = 0.5  # of the processor's time; a hundred tools take a tenth of that
_STACK_BYTES = 512 * 2**20  # only the part that is used takes memory
_MAX_BYTES = _STACK_BYTES + 512 * 2**20
_WALK_TOKENS = 48
_WALK_SECONDS = 0.1
_stack_size_lock = threading.Lock()


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A grammar that is not valid gives a matcher that holds the error."""
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


@cache
def compiler_thread(name: str) -> ThreadPoolExecutor:
    """llguidance follows each `$ref` by recursion. On a usual stack, a long chain of them would end the process."""
    thread = ThreadPoolExecutor(1, f"omni-grammar-{name}")
    with _stack_size_lock:
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            thread.submit(int).result()  # this starts it
        finally:
            threading.stack_size(usual_size)
    return thread


def walk(matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
    """Write the start of a random reply. A grammar that is too costly to follow leaves an error in the matcher."""
    generator = random.Random(0)
    deadline = time.thread_time() + _WALK_SECONDS
    for _ in range(_WALK_TOKENS):
        allowed = matcher.compute_logit_bias()  # a byte for each token
        start = generator.randrange(len(allowed))
        later = allowed[start:] + allowed[:start]
        token = (start + len(later) - len(later.lstrip(b"\0"))) % len(allowed)
        if matcher.is_stopped() or time.thread_time() > deadline:
            return
        if not vocabulary.is_special_token(token):
            matcher.consume_token(token)


def compiles_within_limits(grammar: str, seconds: float) -> bool:
    """Whether compiling the grammar ends in time and in memory, with an error or without."""
    command = [sys.executable, "-P", __file__, str(seconds)]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, start_new_session=True)
    if trial.returncode > 0:  # a limit ends it with a signal
        raise RuntimeError(f"the trial of a grammar failed: {trial.stderr.decode(errors='replace')[-300:]}")
    return trial.returncode == 0


def _main() -> None:
    from llguidance import LLTokenizer

    grammar = sys.stdin.buffer.read().decode()
    seconds = float(sys.argv[1])
    vocabulary = LLTokenizer("byte")
    thread = compiler_thread("trial")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    matcher = thread.submit(compile_grammar, vocabulary, grammar).result()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    walk(matcher, vocabulary)


if __name__ == "__main__":
    _main()
