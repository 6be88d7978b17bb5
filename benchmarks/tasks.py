"""Translation and tagging beside the stock library, and how soon a long text's first sound arrives."""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from http.client import HTTPConnection
from json import dumps
from pathlib import Path

import embeddings
from harness import Report, race, speedup
from loopback import running
from serving import compare, omni_serve, seconds_per_unit

TRANSLATOR = "google-t5/t5-small"
TAGGER = "dslim/bert-base-NER"
SENTENCES = [
    "Good morning.",
    "The river runs cold under the old bridge.",
    "My sister bought a red bicycle on Tuesday morning, and rode it to work for the rest of the week.",
    "Please close the window.",
    "We will meet at the station at seven in the evening.",
    "A good breakfast has bread, fruit and a cup of tea.",
    "The committee has decided that the new school will be built beside the park, although many of the people who "
    "live there would prefer it to be nearer to the centre of the town.",
    "He forgot his keys, and had to wait outside for an hour.",
    "Next year they want to travel to the mountains.",
    "The children are playing football in the garden.",
    "Thank you very much.",
    "If it rains tomorrow, we will stay at home and read, or perhaps visit the museum that opened last month.",
    "The train was late again.",
    "Prices have risen faster than wages in most countries this year.",
    "Where is the nearest hospital?",
    "She has worked as a doctor in the north of the country since she finished her studies.",
]
PROMPTS = [f"translate English to German: {sentence}" for sentence in SENTENCES]
MAX_TOKENS = 128


def our_translator():
    from omni_core import Omni

    omni = Omni(TRANSLATOR, platform="cpu")
    return lambda: [result.text for result in omni.chat(PROMPTS, max_tokens=MAX_TOKENS)]


def stock_translator():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TRANSLATOR)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR)

    def run():
        replies = model.generate(**tokenizer(PROMPTS, padding=True, return_tensors="pt"), max_new_tokens=MAX_TOKENS)
        return tokenizer.batch_decode(replies, skip_special_tokens=True)

    return run


def measure_translation(report, rounds):
    contenders, times = race({"stock": (stock_translator, (), ()), "ours": (our_translator, (), ())}, rounds)
    assert contenders["ours"].value == contenders["stock"].value
    ratio, spread = speedup(times["stock"], times["ours"])
    notes = f"{spread}; ours takes {statistics.median(times['ours']):.2f} s"
    report.add("16 translations, against a padded generate", ratio, at_least=2, notes=notes)


def serve_plain_route(port):
    """Serve a tagger as one would by hand: a FastAPI route that calls the pipeline."""
    import fastapi
    import transformers
    import uvicorn

    app = fastapi.FastAPI()
    pipeline = transformers.pipeline("token-classification", TAGGER, device="cpu")

    @app.get("/health")
    def health():
        return {}

    @app.post("/v1/run")
    def run(body: dict):
        return [{**each, "score": float(each["score"])} for each in pipeline(body["input"], **body["parameters"])]

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


def measure_tagging(report, rounds):
    bodies = [{"input": text, "parameters": {"aggregation_strategy": "simple"}} for text in embeddings.texts(192)]
    with omni_serve(TAGGER) as (our_port, _), running(sys.executable, __file__) as (their_port, _):
        time_theirs = partial(seconds_per_unit, their_port, 32, "/v1/run", bodies)
        time_ours = partial(seconds_per_unit, our_port, 32, "/v1/run", bodies)
        compare(report, "Tagging, 32 clients, against a plain route", 2, rounds, time_theirs, time_ours)


def save_speaker(folder):
    """A VITS of the published size, as MMS's are, with random weights."""
    import torch
    import transformers

    from omni_transformers.tiny import save_vits

    save_vits(folder)  # for its tokenizer
    torch.manual_seed(0)
    transformers.VitsModel(transformers.VitsConfig(vocab_size=259)).save_pretrained(folder)
    return folder


def share_until_first_sound(port):
    """The time until 1,000 bytes of MP3 have arrived, over that of the whole reply; and that time itself."""
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    body = dumps({"input": " ".join(SENTENCES[1:11]), "seed": 0})
    started = time.perf_counter()
    connection.request("POST", "/v1/audio/speech", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert (response.status, len(response.read(1000))) == (200, 1000)
    first = time.perf_counter() - started
    response.read()
    return first / (time.perf_counter() - started), first


def measure_speech(report, rounds):
    with tempfile.TemporaryDirectory() as folder, omni_serve(save_speaker(Path(folder))) as (port, _):
        _, *runs = [share_until_first_sound(port) for _ in range(rounds + 1)]
    share, seconds = map(statistics.median, zip(*runs, strict=True))
    report.add("First sound of ten sentences, over the whole time", share, at_most=0.2, notes=f"after {seconds:.2f} s")


def main():
    measures = {"translation": measure_translation, "tagging": measure_tagging, "speech": measure_speech}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=measures)
    parser.add_argument("--port", type=int, help="serve the plain route there; the benchmark starts that itself")
    options = parser.parse_args()
    if options.port:
        serve_plain_route(options.port)
        return
    report = Report()
    for name in options.only or measures:
        measures[name](report, options.rounds)
    report.finish()


if __name__ == "__main__":
    main()
