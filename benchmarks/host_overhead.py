"""Whether the host keeps an accelerator busy, and what it spends on each streamed token.

`sim` takes a set time for each graph, so its best rate is known. It also computes on the host, which counts
against the host here. The models are tiny, so nearly all the rest is the runtime's own work.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Report, checkout_of, race, speedup, use_checkout
from loopback import BIN, running, share

RELEASE = "bea566f"
REPLY_TOKENS = 250
NUM_STEPS = REPLY_TOKENS - 1  # the first token takes no decoding step
FIELDS = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 1}


def streamed_replies(folder, settings, fields, source=None):
    """128 sampled replies, with a progress event for each token."""
    use_checkout(source)
    from omni_core import Omni

    omni = Omni(folder, max_num_seqs=128, **settings)
    prompts = [{"prompt": [3 + number, 4]} for number in range(128)]

    def run():
        pieces = []
        omni.chat(prompts, on_progress=lambda event: pieces.append(event.text), **FIELDS, **fields)
        assert len(pieces) == len(prompts) * REPLY_TOKENS

    return run


def measure_python(report, folder, rounds):
    seconds = 0.012
    settings = {"platform": "sim", "sim_step_seconds": seconds}
    _, times = race({"sim": (streamed_replies, (folder, settings, {}), ())}, rounds)
    _add_share(report, "128 streamed replies at 12 ms a step", NUM_STEPS * seconds, times["sim"])


def measure_http(report, folder, rounds):
    seconds = 0.008

    async def stream(client, number):
        body = {"prompt": [3 + number, 4], "stream": True, **FIELDS}
        status, events = await client.call("/v1/completions", body)
        assert status == 200, events
        assert events.count(b'"text"') > 0.9 * REPLY_TOKENS  # a special token has no text, and gets no chunk

    # Most of the tiny tokenizer's tokens are half a character, and get no chunk. This model has the printable ones.
    folder = save_model(Path(folder, "printable"), vocab_size=97)
    times = []
    with running(BIN / "omni", "serve", folder, "--platform", "sim", "--sim-step-seconds", seconds) as (port, _):
        for _ in range(rounds + 1):
            started = time.perf_counter()
            asyncio.run(share(port, 32, range(32), stream))
            times.append(time.perf_counter() - started)
    _add_share(report, "32 streams over HTTP at 8 ms a step", NUM_STEPS * seconds, times[1:])


def _add_share(report, measure, device_seconds, times):
    """The times are those of whole calls, with admission and all that comes before and after the steps."""
    shares = [device_seconds / seconds for seconds in times]
    notes = f"{min(shares):.2f} to {max(shares):.2f}"
    report.add(f"Share of the device's rate, {measure}", statistics.median(shares), at_least=0.9, notes=notes)


def one_picture(folder, seconds, steps):
    from omni_core import Omni

    omni = Omni(folder, platform="sim", sim_step_seconds=seconds)
    return lambda: len(omni.generate("a cat", seed=0, num_inference_steps=steps, width=16, height=16))


def measure_pictures(report, folder, rounds):
    from omni_diffusers.tiny import flux, save_tiny

    seconds, steps = 0.01, 100
    folder = save_tiny(flux, Path(folder, "flux"))
    _, times = race({"sim": (one_picture, (folder, seconds, steps), ())}, rounds)
    _add_share(report, f"a picture of {steps} steps at 10 ms a call", steps * seconds, times["sim"])


def embedded_texts(folder, seconds, max_tokens, num_callers):
    """Each caller sends 512 texts of 69,000 tokens in all, as often as there are callers. A run counts the passes."""
    import torch

    from omni_core import Omni

    omni = Omni(folder, platform="sim", sim_step_seconds=seconds, max_num_batched_tokens=max_tokens)
    texts = [f"{number:03} " + "word " * (number * 7 % 53) for number in range(512)]

    def run():
        torch.sim.reset_counters()
        with ThreadPoolExecutor(num_callers) as callers:
            list(callers.map(omni.embed, [texts] * num_callers**2))
        return torch.sim.counters().graph_launches

    return run


def measure_embeddings(report, folder, rounds):
    from omni_transformers.tiny import save_encoder

    seconds = 0.025
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    folder = save_encoder("bert", Path(folder, "bert"), **sizes)
    for label, max_tokens, num_callers in (("", None, 1), (" of 4,096 tokens", 4096, 1), (", 3 callers", None, 3)):
        contenders, times = race({"sim": (embedded_texts, (folder, seconds, max_tokens, num_callers), ())}, rounds)
        _add_share(report, f"512 texts at 25 ms a batch{label}", contenders["sim"].value * seconds, times["sim"])


def measure_token_cost(report, folder, rounds):
    with checkout_of(RELEASE) as release:
        for name, fields in (("no seed", {}), ("seeded", {"seed": 1})):
            arguments = (folder, {"platform": "cpu"}, fields)
            entries = {
                "release": (streamed_replies, (*arguments, release), ()),
                "now": (streamed_replies, arguments, ()),
            }
            _, times = race(entries, rounds)
            ratio, spread = speedup(times["now"], times["release"])
            costs = {label: statistics.median(each) / 128 / REPLY_TOKENS * 1e6 for label, each in times.items()}
            notes = f"{spread}; {costs['now']:.1f} / {costs['release']:.1f} µs"
            report.add(f"Cost of a streamed token over that at {RELEASE}, {name}", ratio, at_most=0.5, notes=notes)


def save_model(folder, **changes):
    from omni_transformers.tiny import save_language_model

    return save_language_model("llama", folder, num_hidden_layers=1, **changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        for measure in (measure_python, measure_http, measure_pictures, measure_embeddings, measure_token_cost):
            measure(report, folder, rounds)
    report.finish()


if __name__ == "__main__":
    main()
