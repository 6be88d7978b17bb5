"""Chat against transformers, on SmolLM2-135M-Instruct."""

import argparse
import statistics

from harness import Report, race, speedup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "tides rain bread maps bees glass chess salt wind clocks ice silk rust owls tea paper"
ASKS = (
    "Explain {}.",
    "Write a short story about {} for a child who cannot sleep.",
    "List some facts about {}, please.",
)
ONE = [("Tell me about the moon.", 64)]
MANY = [(ASKS[index % 3].format(topic), 8 + index * 5 % 16 * 8) for index, topic in enumerate(TOPICS.split())]


def _messages(chats):
    return [[{"role": "user", "content": prompt}] for prompt, _ in chats]


def _stock(dtype):
    import transformers

    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.generation_config.eos_token_id = None
    return tokenizer, model


def padded(dtype):
    tokenizer, model = _stock(dtype)

    def run(chats):
        inputs = tokenizer.apply_chat_template(
            _messages(chats), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        longest = max(length for _, length in chats)
        rows = model.generate(**inputs, max_new_tokens=longest, do_sample=False)[:, -longest:].tolist()
        return [row[:length] for row, (_, length) in zip(rows, chats, strict=True)]

    return run


def continuous(dtype):
    import transformers

    tokenizer, model = _stock(dtype)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    cache = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)

    def run(chats):
        prompts = tokenizer.apply_chat_template(_messages(chats), add_generation_prompt=True)["input_ids"]
        with model.continuous_batching_context_manager(generation, continuous_batching_config=cache) as manager:
            ids = [manager.add_request(ids, max_new_tokens=n) for ids, (_, n) in zip(prompts, chats, strict=True)]
            results = {result.request_id: result for result in (manager.get_result(timeout=600) for _ in ids)}
        return [results[name].generated_tokens for name in ids]

    return run


def ours(dtype):
    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu", dtype=dtype)

    def run(chats):
        requests = [{"messages": turn, "max_tokens": n} for turn, (_, n) in zip(_messages(chats), chats, strict=True)]
        return [result.token_ids for result in omni.chat(requests, temperature=0, ignore_eos=True)]

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    options, report = parser.parse_args(), Report()
    for dtype in options.dtypes:
        for label, chats, target, rivals in [
            ("one chat", ONE, 2, [padded]),
            ("16 chats", MANY, 3, [padded, continuous]),
        ]:
            entries = {build.__name__: (build, (dtype,), (chats,)) for build in (*rivals, ours)}
            contenders, times = race(entries, options.rounds)
            rate = {name: sum(n for _, n in chats) / statistics.median(seconds) for name, seconds in times.items()}
            for rival in (build.__name__ for build in rivals):
                ratio, spread = speedup(times[rival], times["ours"])
                same = sum(a == b for a, b in zip(contenders[rival].value, contenders["ours"].value, strict=True))
                notes = f"{spread}; {rate['ours']:.0f} / {rate[rival]:.0f} tokens/s; {same} replies equal"
                has_target = (dtype, rival) == ("float32", "padded")
                report.add(
                    f"{dtype}, {label}, against {rival}", ratio, at_least=target if has_target else None, notes=notes
                )
    report.finish()


if __name__ == "__main__":
    main()
