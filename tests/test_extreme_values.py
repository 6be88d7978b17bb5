"""Whatever numbers a request holds, it ends, and the request beside it gets what it would get alone."""

import math
import typing

import pytest
from annotated_types import Ge, Gt, Le, Lt
from hypothesis import HealthCheck, given, seed, settings, strategies as st

from omni_core import (
    ChatRequest,
    DeviceOutOfMemoryError,
    EmbedRequest,
    GenerationError,
    ImageRequest,
    InvalidRequestError,
    Omni,
    VideoRequest,
)
from support.pictures import grey_levels, noise_picture

INTEGERS = [0, 1, -1, 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(2**63), 10**400]
# The ends of float16, float32 and float64, and what lies past them.
FLOATS = [0.0, -0.0, 5e-324, 1e-45, 1e-38, 65504.0, 3e38, 1e39, 1.7e308, -1e39, math.inf, -math.inf, math.nan]
PICTURE = {"prompt": "a cat", "num_inference_steps": 2, "width": 16, "height": 16}
MODELS = {
    "chat": (ChatRequest, {"prompt": "a cat", "max_tokens": 3, "top_p": 0.9}),
    "embedding": (EmbedRequest, {"input": "a cat"}),
    "sd": (ImageRequest, {**PICTURE, "image": noise_picture(0)}),
    "flux": (ImageRequest, {**PICTURE, "negative_prompt": "dog", "true_cfg_scale": 2}),
    "wan": (VideoRequest, {**PICTURE, "num_frames": 5}),
}
LONGEST_RUN = 4  # steps, after which a request that is merely long is aborted


def number_types(annotation):
    if annotation in (int, float):
        return {annotation}
    return set().union(*map(number_types, typing.get_args(annotation)))


def near_bounds(field, is_integer):
    """Each of the field's bounds, and its neighbours on both sides."""
    values = []
    for rule in field.metadata:
        for kind, name in ((Ge, "ge"), (Gt, "gt"), (Le, "le"), (Lt, "lt")):
            if isinstance(rule, kind) and is_integer:
                values += [getattr(rule, name) + step for step in (-1, 0, 1)]
            elif isinstance(rule, kind):
                bound = getattr(rule, name)
                values += [math.nextafter(bound, -math.inf), bound, math.nextafter(bound, math.inf)]
    return values


def extremes(kind):
    """The values to try for each numeric field, which are found from the request's own declaration."""
    table = {}
    for name, field in kind.model_fields.items():
        types = number_types(field.annotation)
        if name == "logit_bias":
            table[name] = [{token: 100} for token in INTEGERS] + [{3: bias} for bias in (-100, *FLOATS)]
        elif types and name in ("prompt", "input", "stop_token_ids"):
            table[name] = [[token] for token in INTEGERS]
        elif types:
            is_integer = types == {int}
            table[name] = near_bounds(field, is_integer) + (INTEGERS if is_integer else FLOATS)
    return table


def refuse_long_videos(request):
    """As a server would. A million frames are a valid request, and one step of them takes minutes."""
    if getattr(request, "num_frames", 0) > 257:
        raise InvalidRequestError("too many frames")


@pytest.fixture(scope="module", params=MODELS)
def trial(request, tiny, llama, bert):
    """The table of extremes, and a function that runs some of them beside an ordinary request."""
    kind, usual = MODELS[request.param]
    usual = {**usual, "seed": 1} if "seed" in kind.model_fields else usual
    model = {"chat": llama, "embedding": bert}.get(request.param) or tiny[request.param]
    with Omni(model, platform="cpu", max_num_seqs=2) as omni:
        omni.engine.policy = refuse_long_videos
        [expected] = omni.generate([usual])[0].outputs

        def stop_if_long(progress):
            if progress.request_id == "extreme" and progress.done >= LONGEST_RUN:
                omni.abort("extreme")

        def is_refused(fields):
            try:
                omni.engine.validate([{**usual, **fields}])
            except InvalidRequestError:
                return True
            return False

        def run(fields):
            if is_refused(fields):
                return "rejected"
            items = [{**usual, **fields, "request_id": "extreme"}, usual]
            extreme, ordinary = omni.generate(items, on_error="return", on_progress=stop_if_long)
            if extreme.error:
                is_overflow = isinstance(extreme.error, GenerationError) and "NaN or infinity" in str(extreme.error)
                is_clear = isinstance(extreme.error, InvalidRequestError | DeviceOutOfMemoryError)
                assert is_clear or is_overflow, (fields, extreme.error)
            [output] = ordinary.outputs
            assert output.token_ids == expected.token_ids
            assert output.embedding == pytest.approx(expected.embedding, abs=1e-4)
            if output.image or output.frames:
                assert grey_levels(output.image or output.frames, expected.image or expected.frames) <= 1
            return extreme.finish_reason

        yield extremes(kind), run


def test_every_request_ends_with_extremes_alone_and_together(trial):
    table, run = trial
    changes = [{name: value} for name, values in table.items() for value in values]
    accepted = [change for change in changes if run(change) != "rejected"]  # a refused one would hide the others
    assert 0 < len(accepted) < len(changes)

    @seed(0)
    @settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from(accepted), min_size=2, max_size=6))
    def together(parts):
        run({name: value for part in parts for name, value in part.items()})

    together()
