"""The shape of the packages: what they export, and how they import each other."""

import graphlib

import grimp
import pytest

import omni_core
import omni_core.sdk
import omni_io
from support.helpers import python

PACKAGES = [
    "omni_core",
    "omni_io",
    *("omni_cpu", "omni_cuda", "omni_npu"),
    *(
        "omni_diffusers",
        "omni_transformers",
        "omni_parity",
        "omni_server",
        "omni_ray",
        "omni_speedups",
        "omni_bitexact",
    ),
]


@pytest.mark.parametrize(("packages", "only_at_run_time"), [(PACKAGES, True), (["omni_core"], False)])
def test_no_modules_import_each_other_in_a_cycle(packages, only_at_run_time):
    """In the core, not even the annotations do."""
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=only_at_run_time, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # this raises on a cycle, and names it
    assert order.index("omni_core.scheduler") < order.index("omni_core.engine")


@pytest.mark.parametrize("package", [omni_core, omni_core.sdk, omni_io], ids=["core", "sdk", "io"])
def test_every_exported_name_can_be_imported(package):
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_the_interfaces_load_neither_torch_nor_pillow():
    python(
        "import sys\n"
        "from omni_core import Executor, ModelTransform, Platform, Probe, RequestKind, Runner, Scheduler\n"
        "assert not {'torch', 'PIL'} & set(sys.modules)"
    )
