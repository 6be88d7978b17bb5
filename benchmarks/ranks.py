"""Two ranks against one, with one thread each: chats on a language model, and the steps of a video model."""

import argparse
import os
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from harness import Contender, Report, race, speedup
from pipelines import TEXT_LENGTH, wan

import omni_core as oc

# Qwen3 0.6B's sizes, with random weights.
SIZES = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151_936}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
VIDEO = {"prompt": "a cat on a roof", "width": 128, "height": 128, "num_frames": 9, "num_inference_steps": 6}


class LayerBytes(oc.Probe):
    """Hands back the size of the decoder layers' weights on each rank."""

    name = "layer bytes"

    def attach(self, modules):
        from omni_core.sdk import current_ranks, stored_bytes

        own = sum(stored_bytes(weight) for weight in modules["model"].model.layers.parameters())
        self._sizes = current_ranks().exchange("the layers' bytes", own)

    def needs_every_pass(self):
        return False

    def finish(self, ticket):
        return self._sizes


def open_model(model, **settings):
    os.environ["OMP_NUM_THREADS"] = "1"
    return oc.Omni(model, platform="cpu", dtype="float32", distributed_executor_backend="process", **settings)


def save_language(folder):
    import torch
    import transformers

    from omni_transformers.tiny import save_language_model

    save_language_model("llama", folder)  # for its tokenizer
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3", tie_word_embeddings=True, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def chats(model, num_ranks):
    omni = open_model(model, tensor_parallel_size=num_ranks, enable_prefix_caching=False)

    def run(num_chats):
        generator = random.Random(0)
        requests = [{"prompt": generator.choices(range(3, 259), k=16)} for _ in range(num_chats)]
        results = omni.chat(requests, max_tokens=32, temperature=0, ignore_eos=True)
        return [result.token_ids[:4] for result in results]  # later, a near-tie may part the replies

    return run


def largest_share(model, num_ranks):
    import ranks  # this module under its own name, because a worker cannot import `__main__`

    with open_model(model, tensor_parallel_size=num_ranks, probes=[ranks.LayerBytes()]) as omni:
        return max(omni.chat("Hi", max_tokens=1)[0].outputs[0].probe_data[LayerBytes.name])


def measure_chats(report, rounds):
    with tempfile.TemporaryDirectory() as model:
        save_language(Path(model))
        for label, num_chats, target in [("16 chats", 16, 1.5), ("One chat", 1, None)]:
            contenders, times = race({count: (chats, (model, count), (num_chats,)) for count in (1, 2)}, rounds)
            assert contenders[1].value == contenders[2].value, "the two did not give the same replies"
            ratio, spread = speedup(times[1], times[2])
            notes = f"{spread}; one takes {statistics.median(times[1]):.1f} s"
            report.add(f"{label}: 2 ranks against 1", ratio, at_least=target, notes=notes)
        report.add(
            "A rank's share of the layers' weights", largest_share(model, 2) / largest_share(model, 1), at_most=0.6
        )


def video_steps(model, num_ranks):
    omni = open_model(model, sequence_parallel_size=num_ranks)

    def run():
        """The seconds of a step. The first and the last also encode the prompt and decode the frames."""
        times = {}
        omni.generate(
            VIDEO | {"extra_params": TEXT_LENGTH},
            on_progress=lambda progress: times.setdefault(progress.done, time.perf_counter()),
        )
        return statistics.median(after - before for before, after in pairwise(list(times.values())[1:-1]))

    return run


def measure_video(report, rounds):
    from omni_diffusers.tiny import save_tiny

    times = {1: [], 2: []}
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(wan, Path(folder))
        with Contender(video_steps, model, 1) as one, Contender(video_steps, model, 2) as two:
            for _ in range(rounds + 1):
                for count, contender in ((1, one), (2, two)):
                    contender.time()
                    times[count].append(contender.value)
    ratio, spread = speedup(times[1][1:], times[2][1:])
    notes = f"{spread}; one takes {statistics.median(times[1]):.2f} s"
    report.add("A step of Wan: 2 ranks against 1", ratio, at_least=1.6, notes=notes)


PARTS = {"chats": measure_chats, "video": measure_video}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    options = parser.parse_args()
    report = Report()
    for part in options.parts:
        PARTS[part](report, options.rounds)
    report.finish()


if __name__ == "__main__":
    main()
