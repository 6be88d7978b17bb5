"""A third-party runner: Conway's Life, from a seeded board. Queueing, batching, cancel and devices come with it."""

import sys

import torch
from PIL import Image
from pydantic import Field

import omni_core as oc

OMNI_INTERFACE = 1


class LifeRequest(oc.SeededRequest):
    generations: int = Field(50, ge=1)


class LifePreparer(oc.Preparer):
    request_type = LifeRequest

    def prepare(self, request: LifeRequest) -> oc.Prepared:
        return oc.Prepared(request, oc.Cost(steps=request.generations))


class LifeRunner(oc.Runner):
    def __init__(self, spec: oc.RunnerSpec) -> None:
        self.platform, self.index = spec.platform, spec.device_index
        self.games: dict[int, tuple[int, str]] = {}  # by ticket: its length, and the name of its noise
        self.boards: dict[int, dict[int, torch.Tensor]] = {}  # by ticket and position: a step may be retried

    def step(self, batch: oc.Batch) -> list[oc.Outcome]:
        for work in batch.work:
            if work.start:
                request = work.start.request
                noise = self.platform.noise(request.seed, request.generator_device, self.index)
                self.games[work.ticket] = request.generations, noise.name
                self.boards[work.ticket] = {0: noise.randn((64, 64), device=self.platform.device(self.index)) > 0.5}
        alive = torch.stack([self.boards[work.ticket][work.position] for work in batch.work])
        around = sum(alive.int().roll((down, right), (1, 2)) for down in (-1, 0, 1) for right in (-1, 0, 1))
        outcomes = []
        for work, old, new in zip(batch.work, alive, (around == 3) | (alive & (around == 4)), strict=True):
            (length, stream), done = self.games[work.ticket], work.position + 1
            self.boards[work.ticket] = {work.position: old, done: new}
            output = oc.Output(Image.fromarray(new.cpu().numpy()), generator_device=stream) if done == length else None
            outcomes.append(oc.Outcome(work.ticket, done, (done, length), output))
        return outcomes

    def release(self, ticket: int) -> None:
        self.games.pop(ticket, None)
        self.boards.pop(ticket, None)


class LifeFamily(oc.RunnerFamily):
    name, priority = "life", 1  # asked before the built-in runners, which would look for "life" on the hub

    def serves(self, model: str) -> bool:
        return model == "life"

    def preparer(self, model: str, settings: oc.Settings) -> oc.Preparer:
        return LifePreparer()

    def runner(self, spec: oc.RunnerSpec) -> oc.Runner:
        return LifeRunner(spec)


@oc.hookimpl
def omni_runners() -> list[oc.RunnerFamily]:
    return [LifeFamily()]


if __name__ == "__main__":
    with oc.Omni("life", plugins=[sys.modules[__name__]]) as omni:
        omni.generate(LifeRequest(seed=0))[0].images[0].save("life.png")
