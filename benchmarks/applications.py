"""What structured output costs, and reranking and transcription beside the stock libraries."""

import argparse
import statistics
import sys
from pathlib import Path

import chat
import embeddings
from harness import Report, race, speedup

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the speech that the tests use

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
QUERY = "How does the river shape the old town?"
REPLY_TOKENS = 64
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"enum": ["cook", "pilot", "nurse"]}},
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}  # so that no reply ends early


def chats(count, fields):
    from omni_core import Omni

    omni = Omni(chat.MODEL, platform="cpu", enable_prefix_caching=False)
    prompts = [f"List {20 + number} people in JSON." for number in range(count)]

    def run():
        results = omni.chat(prompts, max_tokens=REPLY_TOKENS, temperature=0, **fields)
        assert all(len(result.token_ids) == REPLY_TOKENS for result in results)

    return run


def our_reranker(documents):
    from omni_core import Omni

    omni = Omni(RERANKER, platform="cpu")
    return lambda: len(omni.rerank(QUERY, documents))


def stock_reranker(documents):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(RERANKER, device="cpu")
    return lambda: len(model.predict([(QUERY, document) for document in documents]))


def recordings():
    """Eight recordings of about ten seconds."""
    from support.speech import SENTENCES, speak

    return [speak(" ".join((SENTENCES * 2)[start : start + 3])) for start in range(8)]


def our_transcriber():
    from omni_core import Omni

    omni = Omni(WHISPER, platform="cpu")
    audio = recordings()
    return lambda: [result.text for result in omni.transcribe(audio)]


def stock_transcriber():
    """Its default is a search with five beams, which would be slower and other work."""
    import transformers

    pipeline = transformers.pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    audio = recordings()
    return lambda: [pipeline(samples, generate_kwargs={"num_beams": 1})["text"].strip() for samples in audio]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="some of: chat, chats, rerank, speech")
    options = parser.parse_args()
    documents = embeddings.texts(128)
    free, held = {"ignore_eos": True}, {"structured_outputs": {"json": PEOPLE}}
    works = {  # what is measured, the baseline, ours, and the target
        "chat": ("Rate of one reply under a schema, over a free one's", (chats, (1, free)), (chats, (1, held)), 0.9),
        "chats": ("The same for 16 replies", (chats, (16, free)), (chats, (16, held)), 0.9),
        "rerank": (
            "128 documents, against CrossEncoder",
            (stock_reranker, (documents,)),
            (our_reranker, (documents,)),
            1.4,
        ),
        "speech": ("8 recordings, against the pipeline in turn", (stock_transcriber, ()), (our_transcriber, ()), 2),
    }
    report = Report()
    for name in options.only or works:
        measure, baseline, ours, target = works[name]
        contenders, times = race({"baseline": (*baseline, ()), "ours": (*ours, ())}, options.rounds)
        assert contenders["ours"].value == contenders["baseline"].value
        ratio, spread = speedup(times["baseline"], times["ours"])
        report.add(
            measure, ratio, at_least=target, notes=f"{spread}; ours takes {statistics.median(times['ours']):.2f} s"
        )
    report.finish()


if __name__ == "__main__":
    main()
