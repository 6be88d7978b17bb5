"""Checks the collectives between two devices, on which `tensor_parallel_size` and `sequence_parallel_size` rest."""

import pickle
from functools import partial

import torch

from omni_core.errors import OmniError, describe
from omni_core.platform import Platform
from omni_core.ranks.collectives import all_gather, all_reduce, connect_devices
from omni_core.ranks.group import current_ranks
from omni_core.ranks.local import local_ranks
from omni_core.settings import Settings
from omni_core.testing.subject import CheckFailure, Subject

_LENGTHS = (1, 4099, 2**19)  # libraries choose their algorithm by the size


def check_collectives(subject: Subject) -> str:
    """Two ranks get the right sums and gathered tensors, in each dtype, for small and large tensors."""
    platform = subject.platform
    count = len(platform.discover())
    if count == 1 and not platform.is_host:
        return "not tried, as there is only one device"
    follow = partial(_follow, pickle.dumps((platform, subject.settings)), (subject.index + 1) % count)
    fix = f"the backend {platform.collective_backend!r}; `collective_backend = 'gloo'` works through the host"
    try:
        with local_ranks(2, follow) as ranks:
            obstacle = ranks.exchange("opening the devices", None)[1]
            if obstacle:  # as for a platform that is defined in a script
                return f"not tried, as a second process cannot open the device: {obstacle}"
            problems = _run_on_each_rank(platform, subject.index)
    except OmniError as error:
        raise CheckFailure(describe(error), fix) from error
    if problems:
        raise CheckFailure(problems[0], fix)
    return f"{platform.collective_backend}, on 2 ranks"


def _follow(pickled: bytes, index: int) -> None:
    platform: Platform
    settings: Settings
    try:
        platform, settings = pickle.loads(pickled)
        platform.activate(settings)
        platform.set_device(index)
    except Exception as error:
        current_ranks().exchange("opening the devices", describe(error))
        return
    current_ranks().exchange("opening the devices", None)
    with torch.no_grad(), platform.context():
        _run_on_each_rank(platform, index)


def _run_on_each_rank(platform: Platform, index: int) -> list[str]:
    """Return what was wrong on either rank."""
    connect_devices(platform, index)
    ranks = current_ranks()
    problems = []
    for name in platform.dtypes(index):
        for length in _LENGTHS:
            with platform.host_context():
                values = torch.randn(2, 3, length, generator=torch.Generator().manual_seed(length))
                first, second = values.to(getattr(torch, name)).transpose(1, 2)
                expected = {"all_reduce": first + second, "all_gather": torch.cat([first, second[:, :2]], 1)}
            own = (second if ranks.index else first).to(platform.device(index))
            actual = {"all_reduce": all_reduce(own), "all_gather": all_gather(own[:, : 3 - ranks.index], 1, [3, 2])}
            for op, result in actual.items():
                on_host = result.cpu()
                with platform.host_context():
                    if not torch.equal(on_host, expected[op]):  # a sum of two has only one right rounding
                        problems.append(f"{op} of {3 * length} values in {name} is wrong on rank {ranks.index}")
    return [problem for of_rank in ranks.exchange("the end of the check", problems) for problem in of_rank]
