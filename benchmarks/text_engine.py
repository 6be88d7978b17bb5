"""What the paged cache, prefix reuse, batched sampling and the replayed step are worth, in float32 on the CPU."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from chat import MANY, MODEL
from harness import Contender, Report, checkout_of, race, speedup, use_checkout

RELEASE = "65001a1"
CONTEXT_BYTES = 8192 * 30 * 2 * 3 * 64 * 4  # tokens, layers, keys and values, heads, head size, float32
SYSTEM_PROMPT_TOKENS = 1400
REPLY_TOKENS = 64


def two_turns():
    """The seconds to the first token of each turn, in a conversation that has a long system prompt."""
    import transformers

    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rules = " ".join(f"Rule {number}: answer briefly, and name your sources." for number in range(200))
    system_prompt = tokenizer.decode(tokenizer.encode(rules)[:SYSTEM_PROMPT_TOKENS])

    def take_turn(messages, salt):
        times = [time.perf_counter()]
        [result] = omni.chat(
            [messages],
            max_tokens=24,
            temperature=0,
            cache_salt=salt,
            on_progress=lambda event: times.append(time.perf_counter()),
        )
        messages.append({"role": "assistant", "content": result.text})
        return times[1] - times[0]

    def run(salt):
        messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": "What is rain?"}]
        first = take_turn(messages, salt)
        messages.append({"role": "user", "content": "And what is snow?"})
        return first, take_turn(messages, salt)

    return run


def measure_second_turn(report, rounds):
    shares = []
    with Contender(two_turns) as conversation:
        for round_number in range(rounds + 1):
            conversation.time(f"round {round_number}")
            first, second = conversation.value
            shares.append(second / first)
    notes = f"{second * 1000:.0f} ms / {first * 1000:.0f} ms"
    report.add("First token, second turn / first turn", statistics.median(shares[1:]), at_most=0.1, notes=notes)


def chats(settings, fields):
    """16 chats at once. No prompt is reused, so every round does the same work."""
    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu", enable_prefix_caching=False, **settings)

    def run(requests):
        return [result.token_ids for result in omni.chat(requests, **fields)]

    return run


def measure_open_ended(report, rounds):
    questions = [f"In one short sentence: what is {chat.prompt.split()[-1]}" for chat in MANY]
    fields = {"temperature": 0, "stop": [".", "\n"]}
    settings = {"kv_cache_memory_bytes": CONTEXT_BYTES}
    entries = {
        "unset": (chats, (settings, fields), (questions,)),
        "set": (chats, (settings, fields | {"max_tokens": 128}), (questions,)),
    }
    contenders, times = race(entries, rounds)
    assert contenders["unset"].value == contenders["set"].value, "the two did not do the same work"
    ratio, spread = speedup(times["unset"], times["set"])
    report.add("Time of 16 chats in one context, max_tokens unset / set", ratio, at_most=1.3, notes=spread)


def measure_sampling(report, rounds):
    requests = [{"messages": chat.messages, "seed": seed} for seed, chat in enumerate(MANY)]
    common = {"max_tokens": REPLY_TOKENS, "ignore_eos": True}
    fields = {
        "greedy": {"temperature": 0},
        "portable": {"temperature": 0.8, "generator_device": "portable"},
        "host": {"temperature": 0.8},
    }
    _, times = race({name: (chats, ({}, common | own), (requests,)) for name, own in fields.items()}, rounds)
    rates = {name: len(requests) * REPLY_TOKENS / statistics.median(seconds) for name, seconds in times.items()}
    for name, target in (("portable", 0.9), ("host", 0.75)):
        ratio, spread = speedup(times["greedy"], times[name])
        notes = f"{spread}; {rates[name]:.0f} / {rates['greedy']:.0f} tokens/s"
        report.add(f"Rate of 16 sampled chats, {name} / greedy", ratio, at_least=target, notes=notes)


def narrow_model(folder, source):
    """One reply of a model that is nearly all overhead. `source` is a checkout to use in place of this one."""
    use_checkout(source)
    import omni_core

    omni = omni_core.Omni(folder, platform="cpu")
    return lambda: omni.chat("Hi", max_tokens=200, temperature=0, ignore_eos=True)[0].token_ids


def measure_overhead(report, rounds):
    from omni_transformers.tiny import save_language_model

    with tempfile.TemporaryDirectory() as folder, checkout_of(RELEASE) as release:
        save_language_model("llama", Path(folder), num_hidden_layers=30)
        entries = {"release": (narrow_model, (folder, release), ()), "now": (narrow_model, (folder, None), ())}
        _, times = race(entries, rounds)
    ratio, spread = speedup(times["release"], times["now"])
    milliseconds = {name: statistics.median(seconds) / 200 * 1000 for name, seconds in times.items()}
    notes = f"{spread}; {milliseconds['now']:.1f} / {milliseconds['release']:.1f} ms a token"
    report.add(f"30 layers of width 64, against {RELEASE}", ratio, at_least=3, notes=notes)


def start_up(enforce_eager):
    from omni_core import Omni

    return lambda: Omni(MODEL, platform="cpu", enforce_eager=enforce_eager).close()


def measure_start_up(report, rounds):
    _, times = race({"replayed": (start_up, (False,), ()), "eager": (start_up, (True,), ())}, rounds)
    added = statistics.median(times["replayed"]) - statistics.median(times["eager"])
    report.add("Seconds that replaying adds at start-up", added, at_most=5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    report = Report()
    for measure in (measure_second_turn, measure_open_ended, measure_sampling, measure_overhead, measure_start_up):
        measure(report, rounds)
    report.finish()


if __name__ == "__main__":
    main()
