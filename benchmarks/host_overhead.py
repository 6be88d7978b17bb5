"""Whether the host keeps an accelerator busy, and what it spends on each streamed token.

`sim` takes a set time for each graph, so its best rate is known. It also computes on the host, which counts
against the host here. The models are tiny, so nearly all the rest is the runtime's own work.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from harness import Contender, Report, checkout_of, race, speedup, use_checkout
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
    """Except for a picture, the times are those of whole calls, with admission and any prefill."""
    shares = [device_seconds / seconds for seconds in times]
    notes = f"{min(shares):.2f} to {max(shares):.2f}"
    report.add(f"Share of the device's rate, {measure}", statistics.median(shares), at_least=0.9, notes=notes)


def picture_steps(folder, seconds):
    """A run returns the mean time from one of a picture's steps to the next."""
    from omni_core import Omni

    omni = Omni(folder, platform="sim", sim_step_seconds=seconds)

    def run():
        times = []
        fields = {"seed": 0, "num_inference_steps": 50, "width": 16, "height": 16}
        omni.generate("a cat", on_progress=lambda event: times.append(time.perf_counter()), **fields)
        steady = times[3:-1]  # at first the host gains on the device, and the last step has the VAE
        return (steady[-1] - steady[0]) / (len(steady) - 1)

    return run


def measure_pictures(report, folder, rounds):
    from omni_diffusers.tiny import flux, save_tiny

    seconds = 0.01
    times = []
    with Contender(picture_steps, save_tiny(flux, Path(folder, "flux")), seconds) as contender:
        for _ in range(rounds + 1):
            contender.time()
            times.append(contender.value)
    _add_share(report, "a picture's steps at 10 ms a call", seconds, times[1:])


def embedded_texts(folder, seconds, max_tokens):
    """One call with 512 texts, of 69,000 tokens in all. A run returns the number of passes."""
    import torch

    from omni_core import Omni

    omni = Omni(folder, platform="sim", sim_step_seconds=seconds, max_num_batched_tokens=max_tokens)
    texts = [f"{number:03} " + "word " * (number * 7 % 53) for number in range(512)]

    def run():
        torch.sim.reset_counters()
        omni.embed(texts)
        return torch.sim.counters().graph_launches

    return run


def measure_embeddings(report, folder, rounds):
    from omni_transformers.tiny import save_encoder

    seconds = 0.025
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    folder = save_encoder("bert", Path(folder, "bert"), max_position_embeddings=512, **sizes)
    for max_tokens in (4096, 16384):
        contenders, times = race({"sim": (embedded_texts, (folder, seconds, max_tokens), ())}, rounds)
        measure = f"512 texts at 25 ms a batch of {max_tokens:,} tokens"
        _add_share(report, measure, contenders["sim"].value * seconds, times["sim"])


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
