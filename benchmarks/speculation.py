"""What n-gram speculation gains and costs, on SmolLM2-135M-Instruct in float32 on the CPU."""

import argparse

from chat import MANY, ONE
from harness import Report, race, speedup
from text_engine import chats

PASSAGE = (
    "The harbour at Saltmere was dug by hand over eleven summers. Its walls are made of grey stone, which was brought "
    "down the river on flat barges. Fishing boats still leave before dawn, and they come back when the tide turns. In "
    "winter the wind blows from the north, and the market moves into the old rope factory. Visitors can climb the "
    "lighthouse on Sundays, and on a clear day they can see the islands from the top."
)
EDIT = f"Copy this text, and change Saltmere to Redcliff.\n\n{PASSAGE}"
# Each has its requests, their length in tokens, and the least speed over that without speculation.
WORKLOADS = {
    "Editing a passage": ([EDIT], 88, 2),
    "One free reply": ([ONE[0].prompt], 128, 0.95),
    "16 chats": ([chat.prompt for chat in MANY], 64, 0.95),
}


def measure_ngrams(report, rounds):
    for label, (requests, length, target) in WORKLOADS.items():
        fields = {"max_tokens": length, "ignore_eos": True, "temperature": 0}
        settings = {"plain": {}, "ngram": {"speculative_method": "ngram"}}
        contenders, times = race({name: (chats, (own, fields), (requests,)) for name, own in settings.items()}, rounds)
        assert contenders["plain"].value == contenders["ngram"].value, "the two did not give the same replies"
        ratio, spread = speedup(times["plain"], times["ngram"])
        report.add(f"{label}: speed with n-grams / without", ratio, at_least=target, notes=spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    report = Report()
    measure_ngrams(report, parser.parse_args().rounds)
    report.finish()


if __name__ == "__main__":
    main()
