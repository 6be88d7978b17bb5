"""Replicas and stages on Ray, with one thread for each worker; and the steps a second that one engine can drive."""

import argparse
import os
import statistics
import time

from harness import Report, race, speedup

import omni_core as oc

PICTURES, CHAT = "google/ddpm-cifar10-32", "HuggingFaceTB/SmolLM2-135M-Instruct"
OMNI_INTERFACE = 1


def _on_ray(model, **settings):
    os.environ["OMP_NUM_THREADS"] = "1"
    return oc.Omni(model, platform="cpu", distributed_executor_backend="ray", **settings)


def replicas(count):
    omni = _on_ray(PICTURES, data_parallel_size=count, max_num_seqs=4)
    return lambda: len(omni.generate([{"seed": seed} for seed in range(24)], num_inference_steps=6))


def stages(count):
    omni = _on_ray(CHAT, pipeline_parallel_size=count, max_num_seqs=8)
    prompts = [f"Tell me about the number {number}." for number in range(16)]
    return lambda: [result.token_ids for result in omni.chat(prompts, max_tokens=48, temperature=0, ignore_eos=True)]


class Nothing(oc.RunnerFamily, oc.Preparer, oc.Runner):
    """A model whose steps take no time."""

    name, priority, request_type = "nothing", 1, oc.Request

    def serves(self, model):
        return model == "nothing"

    def preparer(self, model, settings):
        return self

    def runner(self, spec):
        return self

    def prepare(self, request):
        return oc.Prepared(request, oc.Cost(2000))

    def step(self, batch):
        return [
            oc.Outcome(w.ticket, w.position + 1, output=oc.Output() if w.position == 1999 else None) for w in batch.work
        ]

    def release(self, ticket):
        pass


@oc.hookimpl
def omni_runners():
    return [Nothing()]


def steps_a_second(batch):
    import scaling  # under its own name, so that a worker can import it

    with oc.Omni("nothing", plugins=[scaling], distributed_executor_backend="process", max_num_seqs=batch) as omni:
        started = time.perf_counter()
        omni.generate([{}] * batch)
        return 2000 / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    targets = {"replicas": (replicas, 1.7), "stages": (stages, 1.4)}
    parser.add_argument("--parts", nargs="+", default=list(targets), choices=targets)
    options, report = parser.parse_args(), Report()
    for build, target in map(targets.get, options.parts):
        contenders, times = race({count: (build, (count,), ()) for count in (1, 2)}, options.rounds)
        assert contenders[1].value == contenders[2].value
        ratio, spread = speedup(times[1], times[2])
        report.add(
            f"2 {build.__name__} against 1",
            ratio,
            at_least=target,
            notes=f"{spread}; one takes {statistics.median(times[1]):.1f} s",
        )
    for batch in (1, 32):
        report.add(f"Steps a second of one engine, batches of {batch}", steps_a_second(batch))
    report.finish()


if __name__ == "__main__":
    main()
