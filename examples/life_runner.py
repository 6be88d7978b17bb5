"""A third-party kind of request, with its runner and its HTTP route: Conway's Life, from a seeded board."""

import sys

from PIL import Image
from pydantic import Field

import omni_core as oc
from omni_core.sdk import Probes

OMNI_INTERFACE = 2


class LifeRequest(oc.SeededRequest):
    generations: int = Field(50, ge=1, le=100_000, description="How long to play.")


class LifeRoute(oc.Route):
    path = "/v1/life"

    def reply(self, model: str, results: list[oc.Result], options: oc.RouteOptions) -> dict[str, object]:
        [result] = results
        return {"seed": result.seed, "populations": [output.data["population"] for output in result.outputs]}


class LifeKind(oc.RequestKind):
    name = "life"
    request_type = LifeRequest
    routes = (LifeRoute(),)


class LifePreparer(oc.Preparer[LifeRequest]):
    request_type = LifeRequest

    def prepare(self, request: LifeRequest) -> oc.Prepared[LifeRequest]:
        return oc.Prepared(request, oc.Cost(steps=request.generations))


class LifeRunner(oc.Runner[LifeRequest]):
    def __init__(self, spec: oc.RunnerSpec) -> None:
        self.spec = spec
        self.probes = Probes(spec.probes)
        self.requests: dict[int, LifeRequest] = {}

    def step(self, batch: oc.Batch[LifeRequest]) -> list[oc.Outcome]:
        return [self.play_generation(work) for work in batch.work]

    def play_generation(self, work: oc.Work[LifeRequest]) -> oc.Outcome:
        board = work.carry  # the engine keeps it, so a step that is retried gets the same board again
        if work.start:
            request = self.requests[work.ticket] = work.start.request
            noise = self.spec.platform.noise(request.seed, request.generator_device, self.spec.device_index)
            board = self.probes.filter("on_draw", work.ticket, noise.randn((64, 64))) > 0.5
        board = board.to(self.spec.platform.device(self.spec.device_index))
        block = sum(board.int().roll((down, right), (0, 1)) for down in (-1, 0, 1) for right in (-1, 0, 1))
        board = ((block == 3) | (board & (block == 4))).cpu()

        done = work.position + 1
        total = self.requests[work.ticket].generations
        if done < total:
            return oc.Outcome(work.ticket, done, (done, total), carry=board)
        output = oc.Output(Image.fromarray(board.numpy()), data={"population": int(board.sum())})
        output.probe_data = self.probes.finish(work.ticket)
        return oc.Outcome(work.ticket, done, (done, total), output)

    def release(self, ticket: int) -> None:
        self.requests.pop(ticket, None)
        self.probes.finish(ticket)


class LifeFamily(oc.RunnerFamily):
    name = "life"
    priority = 1  # asked before the built-in runners, which would look for "life" on the hub

    def serves(self, model: str) -> bool:
        return model == "life"

    def make_preparer(self, spec: oc.PreparerSpec) -> oc.Preparer:
        return LifePreparer()

    def runner(self, spec: oc.RunnerSpec) -> oc.Runner:
        return LifeRunner(spec)


@oc.hookimpl
def omni_runners() -> list[oc.RunnerFamily]:
    return [LifeFamily()]


@oc.hookimpl
def omni_kinds() -> list[oc.RequestKind]:
    return [LifeKind()]


if __name__ == "__main__":
    with oc.Omni("life", plugins=[sys.modules[__name__]]) as omni:
        omni.generate(LifeRequest(seed=0))[0].images[0].save("life.png")
