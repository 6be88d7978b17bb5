"""omni-core beside llama.cpp and OpenVINO, on the same weights and cores.

llama.cpp's `llama-batched-bench` must be on the PATH, and `openvino` must be importable.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import chat
import embeddings
import numpy as np
from harness import Contender, Report, race, speedup

sys.path.append(str(Path(__file__).parent.parent / "tests"))

PROMPT_TOKENS = 32
REPLY_TOKENS = 64


def our_chats(settings):
    from omni_core import Omni

    omni = Omni(chat.MODEL, platform="cpu", enable_prefix_caching=False, **settings)

    def run(count):
        prompts = [{"prompt": list(range(100 + index, 100 + index + PROMPT_TOKENS))} for index in range(count)]
        omni.chat(prompts, max_tokens=REPLY_TOKENS, temperature=0, ignore_eos=True)

    return run


def llama_cpp_seconds(file, count):
    """The time that llama.cpp reports for the prompts and the replies. Unlike ours, it leaves out sampling."""
    import torch

    sizes = ["-c", 2048, "-npp", PROMPT_TOKENS, "-ntg", REPLY_TOKENS, "-npl", count, "-t", torch.get_num_threads()]
    command = ["llama-batched-bench", "--model", file, "--output-format", "jsonl", *map(str, sizes)]
    output = subprocess.run(command, capture_output=True, text=True, check=True)
    [line] = [line for line in (output.stdout + output.stderr).splitlines() if line.startswith("{")]
    return json.loads(line)["t"]


def compare_with_llama_cpp(report, rounds, weight_types, settings, label, target=None):
    """Add a row for each type of llama.cpp's weights and each number of chats. `target` is for one chat."""
    from support.gguf_file import save_gguf

    with tempfile.TemporaryDirectory() as folder, Contender(our_chats, settings) as ours:
        for weight_type in weight_types:
            file = save_gguf(chat.MODEL, Path(folder, f"{weight_type}.gguf"), weight_type)
            for count in (1, 16):
                ours.time(count)
                pairs = [(llama_cpp_seconds(file, count), ours.time(count)) for _ in range(rounds)]
                their_times, our_times = zip(*pairs, strict=True)
                ratio, spread = speedup(their_times, our_times)
                rates = [count * REPLY_TOKENS / statistics.median(times) for times in (our_times, their_times)]
                notes = f"{spread}; {rates[0]:.0f} / {rates[1]:.0f} tokens/s"
                measure = f"{count} chats, {label}, against llama.cpp {weight_type}"
                report.add(measure, ratio, at_least=target if count == 1 else None, notes=notes)


def openvino_embeddings():
    """The encoder in float32, fed as `SentenceTransformer.encode` feeds it: batches of 32, sorted by length."""
    import openvino
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(embeddings.MODEL)
    model = transformers.AutoModel.from_pretrained(embeddings.MODEL)
    names = ("input_ids", "attention_mask")
    example = tokenizer(["a cat", "two more words"], padding=True, return_tensors="pt")
    converted = openvino.convert_model(model, example_input={name: example[name] for name in names})
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(texts):
        order = np.argsort([len(text) for text in texts])
        vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
        for start in range(0, len(texts), 32):
            indices = order[start : start + 32]
            batch = tokenizer([texts[index] for index in indices], padding=True, return_tensors="np")
            states = compiled([batch[name] for name in names])[0]
            vectors[indices] = (states * batch["attention_mask"][..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return run


def compare_with_openvino(report, rounds):
    texts = embeddings.texts(512, longest=embeddings.SHORT)
    entries = {"theirs": (openvino_embeddings, (), (texts,)), "ours": (embeddings.ours, ("float32",), (texts,))}
    contenders, times = race(entries, rounds)
    ratio, spread = speedup(times["theirs"], times["ours"])
    rates = [len(texts) / statistics.median(times[name]) for name in ("ours", "theirs")]
    difference = np.abs(contenders["ours"].value - contenders["theirs"].value).max()
    notes = f"{spread}; {rates[0]:.0f} / {rates[1]:.0f} texts/s; vectors within {difference:.0e}"
    report.add("512 short texts, float32, against OpenVINO", ratio, notes=notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if not shutil.which("llama-batched-bench"):
        parser.error("llama.cpp is not on the PATH; conda-forge has it as the package llama.cpp")
    report = Report()
    compare_with_llama_cpp(report, rounds, ["F32", "Q8_0"], {}, "float32")
    compare_with_llama_cpp(report, rounds, ["Q8_0"], {"quantization": "int8"}, "int8", target=1)
    compare_with_openvino(report, rounds)
    report.finish()


if __name__ == "__main__":
    main()
