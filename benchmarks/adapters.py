"""What LoRA adapters cost a batch of chats, on SmolLM2-135M-Instruct in float32 on the CPU."""

import argparse
import tempfile

from chat import MANY, MODEL
from harness import Report, race, speedup
from text_engine import REPLY_TOKENS, chats

NUM_ADAPTERS = 4
# peft's own default for a Llama, and the usual choice of a thorough fine-tune.
CONFIGS = {"rank 8 on q and v": {"r": 8}, "rank 16 on all linear layers": {"r": 16, "target_modules": "all-linear"}}


def save_adapters(folder, config):
    """Save adapters with random weights, and return `lora_modules` for them."""
    import peft
    import transformers

    folders = {f"adapter{number}": f"{folder}/{number}" for number in range(NUM_ADAPTERS)}
    for path in folders.values():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config)).save_pretrained(path)
    return folders


def measure_adapters(report, rounds):
    fields = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 0}
    plain = [{"messages": chat.messages} for chat in MANY]
    mixed = [request | {"lora": f"adapter{index % NUM_ADAPTERS}"} for index, request in enumerate(plain)]
    for label, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = {"lora_modules": save_adapters(folder, config)}
            entries = {"base": (chats, ({}, fields), (plain,)), "adapted": (chats, (settings, fields), (mixed,))}
            _, times = race(entries, rounds)
        ratio, spread = speedup(times["base"], times["adapted"])
        report.add(f"Rate of 16 chats, four adapters of {label} / none", ratio, at_least=0.85, notes=spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    report = Report()
    measure_adapters(report, parser.parse_args().rounds)
    report.finish()


if __name__ == "__main__":
    main()
