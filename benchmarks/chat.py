"""Chat against transformers, on SmolLM2-135M-Instruct.

Each contender is built in its own process, and returns a function from a list of chats to their replies' tokens.
"""

import argparse
import statistics
from typing import NamedTuple

from harness import Report, race, speedup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "tides rain bread maps bees glass chess salt wind clocks ice silk rust owls tea paper"
QUESTIONS = (
    "Explain {}.",
    "Write a short story about {} for a child who cannot sleep.",
    "List some facts about {}, please.",
)


class Chat(NamedTuple):
    prompt: str
    reply_length: int  # in tokens; end tokens are ignored, so that all contenders do the same work

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]


def _mixed_chats():
    """One chat for each topic. The replies have every length from 8 to 128 in steps of 8, in a shuffled order."""
    chats = []
    for index, topic in enumerate(TOPICS.split()):
        question = QUESTIONS[index % len(QUESTIONS)]
        rank = (index * 5) % 16
        chats.append(Chat(question.format(topic), reply_length=8 * (rank + 1)))
    return chats


ONE = [Chat("Tell me about the moon.", reply_length=64)]
MANY = _mixed_chats()


def _load_stock(dtype):
    import transformers

    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.generation_config.eos_token_id = None
    return tokenizer, model


def padded(dtype):
    """transformers' `generate` on one padded batch, which runs until its longest reply is done."""
    tokenizer, model = _load_stock(dtype)

    def run(chats):
        conversations = [chat.messages for chat in chats]
        inputs = tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        longest = max(chat.reply_length for chat in chats)
        sequences = model.generate(**inputs, max_new_tokens=longest, do_sample=False)
        replies = sequences[:, -longest:].tolist()
        return [reply[: chat.reply_length] for reply, chat in zip(replies, chats, strict=True)]

    return run


def continuous(dtype):
    """transformers' own continuous batching."""
    import transformers

    tokenizer, model = _load_stock(dtype)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)

    def run(chats):
        conversations = [chat.messages for chat in chats]
        prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
        request_ids = []
        replies = {}
        with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
            for prompt, chat in zip(prompts, chats, strict=True):
                request_ids.append(manager.add_request(prompt, max_new_tokens=chat.reply_length))
            for _ in request_ids:
                result = manager.get_result(timeout=600)
                replies[result.request_id] = result.generated_tokens
        return [replies[request_id] for request_id in request_ids]

    return run


def ours(dtype):
    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu", dtype=dtype, enable_prefix_caching=False)  # the rounds repeat their prompts

    def run(chats):
        requests = [{"messages": chat.messages, "max_tokens": chat.reply_length} for chat in chats]
        return [result.token_ids for result in omni.chat(requests, temperature=0, ignore_eos=True)]

    return run


def compare(report, label, chats, dtype, rounds, rivals, target):
    """Add a row for each rival. `target` is the speed-up wanted over the padded batch in float32."""
    entries = {build.__name__: (build, (dtype,), (chats,)) for build in (*rivals, ours)}
    contenders, times = race(entries, rounds)
    num_tokens = sum(chat.reply_length for chat in chats)
    rates = {name: num_tokens / statistics.median(seconds) for name, seconds in times.items()}
    for rival in rivals:
        name = rival.__name__
        ratio, spread = speedup(times[name], times["ours"])
        pairs = zip(contenders[name].value, contenders["ours"].value, strict=True)
        num_equal = sum(their_reply == our_reply for their_reply, our_reply in pairs)
        notes = f"{spread}; {rates['ours']:.0f} / {rates[name]:.0f} tokens/s; {num_equal} replies equal"
        has_target = dtype == "float32" and rival is padded
        report.add(f"{dtype}, {label}, against {name}", ratio, at_least=target if has_target else None, notes=notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    options = parser.parse_args()
    report = Report()
    for dtype in options.dtypes:
        compare(report, "one chat", ONE, dtype, options.rounds, rivals=[padded], target=2)
        compare(report, "16 chats", MANY, dtype, options.rounds, rivals=[padded, continuous], target=3)
    report.finish()


if __name__ == "__main__":
    main()
