"""The speed, size and accuracy of `quantization` and bfloat16, against our own float32. `peers.py` has llama.cpp."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import chat
import embeddings
import peers
import pipelines
from harness import Contender, Report, race, speedup

# Prose that played no part in the design: pages of Python's language reference.
PROSE_TOPICS = ("objects", "execmodel", "exceptions", "import", "naming", "truth", "binary", "assignment")
PROSE_TOKENS = 200  # of each


def prose_logprobs(quantization):
    """The deployed model's distribution of the next token, at each position of the prose."""
    import torch
    import transformers

    from omni_core import Omni, Probe

    class Reader(Probe):
        def attach(self, modules):
            self.model = modules["model"]

    reader = Reader()
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat.MODEL)
    ids = torch.tensor([tokenizer.encode(" ".join(topics[name].split()))[:PROSE_TOKENS] for name in PROSE_TOPICS])
    with Omni(chat.MODEL, platform="cpu", quantization=quantization, probes=[reader]), torch.no_grad():
        reader.model.set_attn_implementation("sdpa")
        return reader.model(ids).logits.flatten(0, 1).log_softmax(-1)


def measure_chat(report, rounds):
    levels = (None, "int8", "int4")
    _, times = race({level: (peers.our_chats, ({"quantization": level},), (1,)) for level in levels}, rounds)
    expected = prose_logprobs(None)
    for level in levels[1:]:
        has_targets = level == "int8"
        ratio, spread = speedup(times[None], times[level])
        notes = f"{spread}; {peers.REPLY_TOKENS / statistics.median(times[level]):.0f} tokens/s"
        report.add(f"One chat, {level}", ratio, at_least=1.3 if has_targets else None, notes=notes)
        actual = prose_logprobs(level)
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean().item()
        agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean().item()
        report.add(f"KL, {level}", divergence, at_most=0.003 if has_targets else None)
        report.add(f"Same top token, {level}", agreement, at_least=0.97 if has_targets else None)


def measure_batches(report, rounds):
    settings = {"float32": {}, "int8": {"quantization": "int8"}, "bfloat16": {"dtype": "bfloat16"}}
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(Contender(peers.our_chats, each)) for name, each in settings.items()}
        for count in (1, 5, 24):
            rows = [{name: each.time(count) for name, each in contenders.items()} for _ in range(rounds + 1)][1:]
            for name, target in (("int8", 1.2), ("bfloat16", 1)):
                times = [row[name] for row in rows]
                ratio, spread = speedup([row["float32"] for row in rows], times)
                notes = f"{spread}; {count * peers.REPLY_TOKENS / statistics.median(times):.0f} tokens/s"
                report.add(f"{count} chats, {name}", ratio, at_least=target, notes=notes)


def measure_embeddings(report, rounds):
    sentences = [sentence for name in PROSE_TOPICS for sentence in " ".join(topics[name].split()).split(". ")]
    texts = [sentence[:300] for sentence in sentences[:256]] + embeddings.texts(128, longest=embeddings.SHORT)
    entries = {level: (embeddings.ours, ("float32", level), (texts,)) for level in (None, "int8")}
    contenders, times = race(entries, rounds)
    ratio, spread = speedup(times[None], times["int8"])
    report.add(f"{len(texts)} texts, int8", ratio, at_least=1.7, notes=spread)
    cosines = (contenders[None].value * contenders["int8"].value).sum(axis=1)
    report.add("Lowest cosine, int8", cosines.min(), at_least=0.995, notes=f"the mean is {cosines.mean():.4f}")


def measure_flux(report, rounds):
    from omni_core.sdk import stored_bytes
    from omni_diffusers.tiny import save_tiny
    from omni_speedups.quantization import Quantization

    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(pipelines.flux, Path(folder))
        _, times = race(
            {level: (pipelines.ours, (model, "flux", True, level), (1,)) for level in (None, "int8")}, rounds
        )
    ratio, spread = speedup(times[None], times["int8"])
    report.add("Flux of width 768, int8", ratio, at_least=1.5, notes=spread)
    for level, target in (("int8", 0.3), ("int4", 0.18)):
        transformer = pipelines.flux().transformer
        size = sum(map(stored_bytes, transformer.parameters()))
        Quantization(level, exempt=[], is_whole_model=True).apply("transformer", transformer)
        share = sum(map(stored_bytes, transformer.parameters())) / size
        report.add(f"Its weights in {level} / float32", share, at_most=target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    report = Report()
    for measure in (measure_chat, measure_batches, measure_embeddings, measure_flux):
        measure(report, rounds)
    report.finish()


if __name__ == "__main__":
    main()
