"""Measures two replicas and two stages on Ray against one worker, and the steps a second that one engine can drive."""

import argparse
import os
import statistics
import time

from harness import Report, race, speedup

import omni_core as oc

OMNI_INTERFACE = 2  # this module is also the plugin that supplies the empty model
PICTURE_MODEL = "google/ddpm-cifar10-32"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMPTY_MODEL_STEPS = 2000


def open_on_ray(model, **settings):
    os.environ["OMP_NUM_THREADS"] = "1"  # so that two workers have twice the cores of one
    return oc.Omni(model, platform="cpu", distributed_executor_backend="ray", **settings)


def replicas(count):
    omni = open_on_ray(PICTURE_MODEL, data_parallel_size=count, max_num_seqs=4)
    requests = [{"seed": seed} for seed in range(24)]

    def run():
        return len(omni.generate(requests, num_inference_steps=6))

    return run


def stages(count):
    omni = open_on_ray(CHAT_MODEL, pipeline_parallel_size=count, max_num_seqs=8, enable_prefix_caching=False)
    prompts = [f"Tell me about the number {number}." for number in range(16)]

    def run():
        results = omni.chat(prompts, max_tokens=48, temperature=0, ignore_eos=True)
        return [result.token_ids for result in results]

    return run


# Each part's builder, and the speed-up that two workers should give.
PARTS = {"replicas": (replicas, 1.7), "stages": (stages, 1.4)}


class EmptyPreparer(oc.Preparer):
    request_type = oc.Request

    def prepare(self, request):
        return oc.Prepared(request, oc.Cost(EMPTY_MODEL_STEPS))


class EmptyRunner(oc.Runner):
    def step(self, batch):
        outcomes = []
        for work in batch.work:
            position = work.position + 1
            output = oc.Output() if position == EMPTY_MODEL_STEPS else None
            outcomes.append(oc.Outcome(work.ticket, position, output=output))
        return outcomes

    def release(self, ticket):
        pass


class EmptyFamily(oc.RunnerFamily):
    """A model whose steps take no time, so that only the engine's own work is measured."""

    name = "empty"
    priority = 1

    def serves(self, model):
        return model == "empty"

    def make_preparer(self, spec):
        return EmptyPreparer()

    def runner(self, spec):
        return EmptyRunner()


@oc.hookimpl
def omni_runners():
    return [EmptyFamily()]


def steps_a_second(batch_size):
    import scaling  # this module under its own name, because a worker cannot import `__main__`

    with oc.Omni("empty", plugins=[scaling], distributed_executor_backend="process", max_num_seqs=batch_size) as omni:
        started = time.perf_counter()
        omni.generate([{}] * batch_size)
        return EMPTY_MODEL_STEPS / (time.perf_counter() - started)


def compare_two_with_one(part, rounds, report):
    build, target = PARTS[part]
    contenders, times = race({count: (build, (count,), ()) for count in (1, 2)}, rounds)
    assert contenders[1].value == contenders[2].value
    ratio, spread = speedup(times[1], times[2])
    notes = f"{spread}; one takes {statistics.median(times[1]):.1f} s"
    report.add(f"2 {part} against 1", ratio, at_least=target, notes=notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    options = parser.parse_args()
    report = Report()
    for part in options.parts:
        compare_two_with_one(part, options.rounds, report)
    for batch_size in (1, 32):
        report.add(f"Steps a second of one engine, batches of {batch_size}", steps_a_second(batch_size))
    report.finish()


if __name__ == "__main__":
    main()
