"""What `bit_exact` costs, against the stock libraries in float32."""

import argparse
import statistics

import chat
import embeddings
from harness import Report, race, speedup

PICTURE_MODEL = "google/ddpm-cifar10-32"
STEPS = 8


def stock_picture():
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(PICTURE_MODEL)
    pipeline.set_progress_bar_config(disable=True)
    return lambda: pipeline(num_inference_steps=STEPS).images[0].size


def exact(model, requests):
    from omni_core import Omni

    settings = {"enable_prefix_caching": False} if model == chat.MODEL else {}  # the rounds repeat their prompts
    omni = Omni(model, platform="cpu", bit_exact=True, **settings)
    return lambda: len(omni.generate(requests))


def as_requests(chats):
    fields = {"temperature": 0, "ignore_eos": True}
    return [{"messages": each.messages, "max_tokens": each.reply_length, **fields} for each in chats]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="some of: picture, chat, embeddings, chats")
    options = parser.parse_args()
    texts = embeddings.texts(128)
    one_chat = [chat.ONE[0]._replace(reply_length=32)]
    works = {  # the stock library, ours, and the most time that ours may take for each unit of stock's
        "picture": ((stock_picture, (), ()), (PICTURE_MODEL, {"seed": 0, "num_inference_steps": STEPS}), 1.5),
        "chat": ((chat.padded, ("float32",), (one_chat,)), (chat.MODEL, as_requests(one_chat)), 1.5),
        "embeddings": ((embeddings.stock, ("float32",), (texts,)), (embeddings.MODEL, texts), 1.5),
        "chats": ((chat.padded, ("float32",), (chat.MANY,)), (chat.MODEL, as_requests(chat.MANY)), 1),
    }
    report = Report()
    for name in options.only or works:
        stock, ours, target = works[name]
        _, times = race({"stock": stock, "ours": (exact, ours, ())}, options.rounds)
        ratio, spread = speedup(times["ours"], times["stock"])
        notes = f"{spread}; stock takes {statistics.median(times['stock']):.2f} s"
        report.add(f"{name}: our time over stock's", ratio, at_most=target, notes=notes)
    report.finish()


if __name__ == "__main__":
    main()
