"""Chats on a hybrid, against commit bea566f. The model is a Qwen3.5 with random weights, in float32 on the CPU."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from harness import Report, checkout_of, race, speedup, use_checkout

RELEASE = "bea566f"
# Half of Qwen3.5 0.8B's layers at their real width, with a smaller vocabulary: 280 million parameters.
SIZES = {"num_hidden_layers": 12, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 32_000}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 4096}
SIZES |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True}
SIZES |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# Each has its number of chats, the tokens of a prompt and of a reply, and the least speed over the release's.
WORKLOADS = {"16 chats": (16, 32, 32, 3), "One chat": (1, 32, 64, None), "A long prompt": (1, 1024, 1, None)}


def save_hybrid(folder):
    import torch
    import transformers

    from omni_transformers.tiny import save_language_model

    save_language_model("llama", folder)  # for its tokenizer
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SIZES)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def chats(model, checkout):
    use_checkout(checkout)
    from omni_core import Omni

    omni = Omni(model, platform="cpu", dtype="float32")

    def run(num_chats, prompt_tokens, reply_tokens):
        generator = random.Random(0)
        prompts = [generator.choices(range(3, 259), k=prompt_tokens) for _ in range(num_chats)]
        fields = {"max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
        results = omni.chat([{"prompt": prompt} for prompt in prompts], cache_salt=str(time.time()), **fields)
        return [result.token_ids[:8] for result in results]  # later, a near-tie may part the replies

    return run


def measure_hybrid(report, rounds):
    with tempfile.TemporaryDirectory() as model, checkout_of(RELEASE) as release:
        save_hybrid(Path(model))
        for label, (*workload, target) in WORKLOADS.items():
            entries = {"then": (chats, (model, release), workload), "now": (chats, (model, None), workload)}
            contenders, times = race(entries, rounds)
            assert contenders["then"].value == contenders["now"].value, "the two did not give the same replies"
            ratio, spread = speedup(times["then"], times["now"])
            notes = f"{spread}; {min(times['now']):.2f} s"
            report.add(f"{label} on a hybrid: speed / {RELEASE}'s", ratio, at_least=target, notes=notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    report = Report()
    measure_hybrid(report, parser.parse_args().rounds)
    report.finish()


if __name__ == "__main__":
    main()
