"""Checks the random numbers against known values, and a GPU's own generator against its emulation."""

import json
import math
from pathlib import Path

from hardware_report.context import Context, SkipError

_PRINTED_VECTORS = Path(__file__).parents[3] / "tests/fixtures/cuda_randn_vectors.json"
# The start of `torch.randn(64)` on the CPU after seed 0.
_HOST_VALUES = (-1.1258, -1.1524, -0.2506, -0.4339, 0.8487, 0.6920, -0.3160, -2.1152)
# A GPU's sine and logarithm round in their own way. A value from the wrong place in the stream is off by about 1.
_TOLERANCE = 1e-4
# These are drawn one after another: less than a block of threads, the latents of Stable Diffusion, Flux and Wan, which
# take several passes of a whole GPU, and then an odd size, which shows that the stream has moved on correctly.
_SHAPES = ((5,), (1, 4, 64, 64), (1, 16, 128, 128), (1, 16, 21, 90, 160), (3, 1001))
_SEEDS = (0, 2**40 + 7)


def check_host_noise(context: Context) -> str:
    """The streams that the host computes give known values on this host, and reach the device unchanged."""
    platform, index = context.open_device()
    import torch

    device = platform.device(index)
    drawn = platform.noise(0, "host", index).randn([64], device=device)
    _add_comparison(context, "The host's stream", drawn[: len(_HOST_VALUES)], torch.tensor(_HOST_VALUES))

    shape = (1, 16, 128, 128)
    expected = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    for name in platform.dtypes(index):
        dtype = getattr(torch, name)
        drawn = platform.noise(1, "host", index).randn(shape, dtype, device)
        _add_comparison(context, f"On the device in {name}", drawn, expected.to(dtype), tolerance=0)

    vectors = _printed_vectors()
    for vector in vectors:
        stream = "cuda-h100"
        if vector["thread_capacity"]:  # only the product of a card's two sizes matters
            stream = f"cuda-{vector['thread_capacity'] // 256}x256"
        _add_vector(context, "Emulated", vector, platform.noise(vector["seed"], stream, index))
    return f"the host's noise arrives bit for bit, and the emulation gives {len(vectors)} vectors that GPUs printed"


def check_device_noise(context: Context) -> str:
    """The device's generator gives what is emulated under its name, and what other GPUs have printed."""
    platform, index = context.open_device()
    name = platform.noise(0, "device", index).name
    # `platform.noise` could answer to this name with the device's generator, which would then be compared with itself.
    streams = [stream for stream in platform.streams if stream.open(name, 0)]
    if not streams:
        raise SkipError(f"no installed stream emulates this device's generator, which is called {name!r}")

    for seed in _SEEDS:
        native = platform.noise(seed, "device", index)
        emulated = streams[0].open(name, seed)
        for shape in _SHAPES:
            label = f"Seed {seed}, {'x'.join(map(str, shape))}"
            _add_comparison(context, label, native.randn(shape), emulated.randn(shape))

    if name.startswith("cuda-"):
        for vector in _printed_vectors():
            if vector["thread_capacity"] is None:  # the others hold only for the model of GPU that printed them
                _add_vector(context, "Printed", vector, platform.noise(vector["seed"], "device", index))
    return f"the device's generator gives the emulated stream {name}"


def _printed_vectors():
    return json.loads(_PRINTED_VECTORS.read_text(encoding="utf-8"))["vectors"]


def _add_vector(context, label, vector, source):
    """Compare a newly seeded source with values that a GPU printed."""
    import torch

    for shape in vector["prior_draws"]:
        source.randn(shape)
    drawn = source.randn(vector["shape"]).flatten()[vector["flat_indices"]]
    expected = torch.tensor(vector["values"])
    tolerance = vector["atol"]
    dtype = getattr(torch, vector["dtype"])
    _add_comparison(context, f"{label}: {vector['id']}", drawn.to(dtype), expected, tolerance)


def _add_comparison(context, name, drawn, expected, tolerance=_TOLERANCE):
    difference = (drawn.cpu().float() - expected.cpu().float()).abs().nan_to_num(math.inf).max().item()
    text = f"the largest difference is {difference:.2g}, and {tolerance:g} is allowed"
    context.add(name, text, passed=difference <= tolerance, largest_difference=difference)
