"""Whatever release 65001a1 offered is still there, and its seeds give what they gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import release

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/release_65001a1.json").read_text())


def test_every_exported_name_takes_the_same_arguments_and_needs_no_more():
    current = release.names()
    removed = {"omni_core.model_file", "omni_core.Scheduler.acquit"}  # the changelog has the upgrade steps
    assert RELEASED["names"].keys() - current.keys() == removed
    for name in RELEASED["names"].keys() - removed:
        old = RELEASED["names"][name]
        new = current[name]
        assert new["positional"][: len(old["positional"])] == old["positional"], name
        assert set(new["named"]) >= set(old["named"]), name
        assert set(new["required"]) <= set(old["required"]), name


def test_every_setting_and_request_field_keeps_its_default():
    changed = {"setting dtype": "'auto'"}  # the changelog has the upgrade step
    current = release.defaults()
    assert {name: current.get(name) for name in RELEASED["defaults"]} == RELEASED["defaults"] | changed


def what_is_gone(released, current):
    gone = [name for name in released if name not in current]
    for name, members in released.items():
        gone += [f"{name} {member}" for member in members if member not in current.get(name, ())]
    return gone


def test_every_command_keeps_its_flags():
    assert what_is_gone(RELEASED["flags"], release.flags()) == []


def test_every_route_keeps_its_fields(bert):
    assert what_is_gone(RELEASED["routes"], release.routes(bert)) == []


@pytest.mark.parametrize("name", RELEASED["results"])
def test_seeds_keep_their_results(name, tiny, llama, bert, tmp_path):
    text_models = {"llama": llama, "bert": bert}
    model = name
    if "/" not in name:
        model = release.with_fixed_weights(text_models.get(name) or tiny[name], tmp_path / name)
    rounding = {"llama": 0, release.SMOL: 0, "bert": 1e-4}.get(name, 1)  # a picture may be a grey level off
    np.testing.assert_allclose(release.seeded_results(name, model), RELEASED["results"][name], rtol=0, atol=rounding)
