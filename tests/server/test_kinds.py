"""The routes of a plugin's kind of request, which the server knows nothing about."""

import asyncio
import json
import threading
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

import omni_core as oc
from omni_server.app import make_app
from support.serving import count_in, eventually, in_process, service_for


class Die(BaseModel):
    sides: int = 6


class DiceRequest(oc.SeededRequest):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    rolls: int = Field(ge=1)
    die: Die = Die()
    width: int | None = None
    size: int | None = None  # not a picture's WIDTHxHEIGHT
    metadata: str | None = None  # the server drops this name from other bodies
    weights: list[float] = []  # noqa: RUF012
    table: np.ndarray | None = None  # it has no JSON schema
    waits: bool = False


class DiceOptions(oc.RouteOptions):
    double: bool = False
    fail_in: Literal["request_fields", "reply", "first item", "last item", "encoding"] | None = None


class DiceRoute(oc.Route[DiceOptions]):
    """Rolls dice."""

    path = "/v1/dice"
    options_type = DiceOptions
    inputs_field = "rolls"
    threads = None  # those on which the last reply's items were made

    def request_fields(self, fields, options):
        if options.fail_in == "request_fields":
            raise KeyError("oops")
        if fields["rolls"] == 13:
            raise oc.InvalidRequestError("that is unlucky")
        if options.double:
            return fields | {"rolls": 2 * fields["rolls"]}
        return fields

    def reply(self, model, results, options):
        if options.fail_in == "reply":
            raise KeyError("oops")
        if options.fail_in == "encoding":
            return {"total": np.float32("nan")}
        first = results[0]
        return {
            "throws": self._throws(results, options),
            "model": model,
            "total": first.data["faces"].sum(),
            "seeds": (result.seed for result in results),
            "request": first.request.model_dump(),
        }

    def _throws(self, results, options):
        DiceRoute.threads = set()
        if options.fail_in == "first item":
            raise KeyError("oops")
        for result in results:
            DiceRoute.threads.add(threading.current_thread())
            yield {"faces": result.data["faces"]}
        if options.fail_in == "last item":
            raise KeyError("oops")


class DiceKind(oc.RequestKind):
    name = "dice"
    request_type = DiceRequest
    routes = (DiceRoute(),)


def faces(seed, rolls):
    return np.random.default_rng(seed).integers(1, 7, rolls)


class Dice(oc.RunnerFamily, oc.Preparer, oc.Runner):
    """A plugin with one kind of request and one model, whose steps wait for `gate` if a request says so."""

    OMNI_INTERFACE = 2
    name = "dice"
    priority = 1

    def __init__(self, kind):
        self.kind = kind
        self.request_type = kind.request_type
        self.gate = threading.Event()

    @oc.hookimpl
    def omni_runners(self):
        return [self]

    @oc.hookimpl
    def omni_kinds(self):
        return [self.kind]

    def serves(self, model):
        return model == "dice"

    def make_preparer(self, spec):
        return self

    def runner(self, spec):
        return self

    def prepare(self, request):
        return oc.Prepared(request, oc.Cost(steps=1))

    def step(self, batch):
        outcomes = []
        for work in batch.work:
            request = work.start.request
            if request.waits:
                assert self.gate.wait(60)
            output = oc.Output(data={"faces": faces(request.seed, request.rolls)})
            outcomes.append(oc.Outcome(work.ticket, 1, output=output))
        return outcomes

    def release(self, ticket):
        pass


def open_dice(plugin, **settings):
    return oc.AsyncOmni("dice", plugins=[plugin], platform="cpu", **settings)


@pytest.fixture(scope="module")
def dice():
    with open_dice(Dice(DiceKind())) as omni:
        yield omni


@pytest.fixture
def post(dice):
    async def send(body, settings):
        async with in_process({"dice": dice}, **settings) as http:
            return await http.post("/v1/dice", json=body)

    return lambda body, **settings: asyncio.run(send(body, settings))


def test_a_route_gives_its_reply_with_iterators_and_numpy_values_as_json(post):
    reply = post({"rolls": [2, 3], "seed": 7, "double": True}).json()
    assert reply["model"] == "dice"
    assert reply["throws"] == [{"faces": faces(7, 4).tolist()}, {"faces": faces(7, 6).tolist()}]
    assert reply["total"] == faces(7, 4).sum()
    assert reply["seeds"] == [7, 7]


def test_seeds_and_extra_body_are_adapted_as_on_other_routes(post):
    request = post({"rolls": 1, "user": "me", "extra_body": {"seed": -1, "generator_device": "cpu:0"}}).json()[
        "request"
    ]
    assert request["seed"] == 2**63 - 1
    assert request["generator_device"] == "cpu"


def test_a_plugins_fields_have_room_and_keep_their_meaning(post):
    fields = {"metadata": "a" * 50_000, "weights": [0.5] * 50_000, "size": 5}
    request = post({"rolls": 1, **fields}).json()["request"]
    assert {name: request[name] for name in fields} == fields


def test_a_large_reply_is_made_off_the_event_loop_and_sent_in_pieces(post):
    reply = post({"rolls": [20_000] * 20, "seed": 1})
    assert "content-length" not in reply.headers
    assert reply.json()["throws"] == [{"faces": faces(1, 20_000).tolist()}] * 20
    assert threading.current_thread() not in DiceRoute.threads


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({}, "rolls", "it has 0 items"),
        ({"rolls": [1] * 4}, "rolls", "--max-items"),
        ({"rolls": 0}, "rolls", "rolls: Input should be greater"),
        ({"rolls": [1, 0]}, "rolls", "rolls[1]: rolls: Input should be greater"),
        ({"rolls": [1, 1, 13]}, "rolls", "rolls[2]: that is unlucky"),
        ({"rolls": 13}, None, "that is unlucky"),
        ({"rolls": 1, "double": "twice"}, "double", "valid boolean"),
        ({"rolls": 1, "colour": "red"}, "colour", "not permitted"),
        ({"rolls": 1, "n": 17}, "n", "--max-n"),
        ({"rolls": 1, "width": 20_000}, "size", "for one side"),
        ({"rolls": 1, "weights": [1] * 100_001}, "weights", "100,000 items"),
        ({"rolls": [[[1] * 100_001]]}, "rolls", "100,000 values"),
    ],
)
def test_a_refusal_names_its_field_and_its_cause(post, body, param, cause):
    reply = post(body, max_items=3)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] == param


def test_a_route_needs_the_key_and_a_model_of_its_kind(post):
    assert post({"rolls": 1}, api_key="secret").status_code == 401
    assert post({"rolls": 1, "model": "cards"}).status_code == 404


@pytest.mark.parametrize("place", ["request_fields", "reply", "first item", "encoding"])
def test_a_route_that_raises_fails_that_request_alone(dice, place):
    async def scenario():
        async with in_process({"dice": dice}) as http:
            bodies = [{"rolls": 1, "fail_in": place}, {"rolls": 1}]
            return await asyncio.gather(*(http.post("/v1/dice", json=body) for body in bodies))

    failed, neighbour = asyncio.run(scenario())
    assert failed.status_code == 500
    assert failed.json()["error"]["code"] == "internal_error"
    assert neighbour.status_code == 200
    assert not dice.engine.has_unfinished()


def test_a_reply_that_fails_after_it_has_begun_is_left_unfinished_and_counted_as_an_error(dice):
    body = json.dumps({"rolls": [20_000] * 20, "fail_in": "last item"}).encode()
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent = []

    async def send(message):
        sent.append(message)

    async def scenario():
        async with in_process({"dice": dice}) as http:
            headers = [(b"content-type", b"application/json")]
            scope = {"type": "http", "method": "POST", "path": "/v1/dice", "query_string": b"", "headers": headers}
            await make_app(http.service)(scope, incoming.get, send)
            return (await http.get("/metrics")).text

    assert count_in(asyncio.run(scenario()), "requests", route="/v1/dice", status=500) == 1
    assert sent[0]["status"] == 200
    assert sent[-1]["more_body"]


def test_a_route_has_the_queue_limit_the_time_limit_and_metrics():
    plugin = Dice(DiceKind())

    async def scenario(omni):
        async with in_process({"dice": omni}) as http, in_process({"dice": omni}, request_time_limit=0.05) as hasty:
            running = asyncio.create_task(http.post("/v1/dice", json={"rolls": 1, "waits": True}))
            await eventually(lambda: omni.engine.status().running == 1)
            assert (await hasty.post("/v1/dice", json={"rolls": 1})).status_code == 504
            await eventually(lambda: omni.engine.status().waiting == 0)

            waiting = asyncio.create_task(http.post("/v1/dice", json={"rolls": 1}))
            await eventually(lambda: omni.engine.status().waiting == 1)
            refused = await http.post("/v1/dice", content=b"not even read")
            assert refused.json()["error"]["code"] == "queue_full"

            plugin.gate.set()
            await asyncio.gather(running, waiting)
            return (await http.get("/metrics")).text

    with open_dice(plugin, max_num_seqs=1, max_waiting_queue_length=1) as omni:
        try:
            metrics = asyncio.run(scenario(omni))
        finally:
            plugin.gate.set()
    assert count_in(metrics, "requests", route="/v1/dice", status=200) == 2
    assert count_in(metrics, "requests", route="/v1/dice", status=503) == 1


def test_the_openapi_page_describes_the_route_and_those_of_installed_kinds(dice):
    page = make_app(service_for({"dice": dice})).openapi()
    operation = page["paths"]["/v1/dice"]["post"]
    properties = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert operation["description"] == "Rolls dice."
    assert {"model", "rolls", "seed", "double", "table"} <= properties.keys()
    assert [choice["type"] for choice in properties["rolls"]["anyOf"]] == ["integer", "array"]
    assert properties["die"]["$ref"] == "#/components/schemas/Die"
    assert "Die" in page["components"]["schemas"]
    assert "/v1/embeddings" in page["paths"]


def kind_with_route(request_type=DiceRequest, **attributes):
    route = type("OtherRoute", (DiceRoute,), attributes)()
    return type("OtherKind", (DiceKind,), {"request_type": request_type, "routes": (route,)})()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/v1/embeddings", "and EmbeddingsRoute of the kind 'embedding' both claim"),
        ("/v1/completions", "and the server's own route /v1/completions both claim"),
        ("/v1/videos/dice", "and the server's own route /v1/videos/{video_id} both claim"),
        ("/health", "and the server's own route /health both claim"),
        ("/docs", "and the server's own route /docs both claim"),
        ("/v1/{name}", "needs a fixed path"),
        ("dice", "needs a fixed path"),
    ],
)
def test_a_path_that_cannot_be_used_stops_the_start(path, cause):
    with open_dice(Dice(kind_with_route(path=path))) as omni, pytest.raises(oc.SetupError) as refusal:
        make_app(service_for({"dice": omni}))
    assert str(refusal.value).startswith(f"OtherRoute of the kind 'dice' {cause}")


@pytest.mark.parametrize("inputs_field", ["rolls", "image"])
def test_a_kind_that_extends_image_requests_can_name_no_file(inputs_field, tmp_path):
    class PaintedDiceRequest(oc.ImageRequest):
        rolls: int

    async def scenario(omni):
        async with in_process({"dice": omni}) as http:
            return await http.post("/v1/dice", json={"rolls": 1, "image": str(tmp_path / "secret.png")})

    with open_dice(Dice(kind_with_route(PaintedDiceRequest, inputs_field=inputs_field))) as omni:
        assert "opens no file" in asyncio.run(scenario(omni)).text
