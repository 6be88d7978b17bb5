"""The shape of the packages: what they export, how they import each other, and the imports that used to work."""

import graphlib
import importlib
import pkgutil

import grimp
import pytest

import omni_core
import omni_core.sdk
from support.helpers import python

PACKAGES = [
    "omni_core",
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


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # this raises on a cycle, and names it
    assert order.index("omni_core.scheduler") < order.index("omni_core.engine")


@pytest.mark.parametrize("package", [omni_core, omni_core.sdk], ids=["core", "sdk"])
def test_every_exported_name_can_be_imported(package):
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_the_interfaces_load_neither_torch_nor_pillow():
    python(
        "import sys\n"
        "from omni_core import Executor, ModelTransform, Platform, Probe, RequestKind, Runner, Scheduler\n"
        "assert not {'torch', 'PIL'} & set(sys.modules)"
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("cli:main", "cli.app:main"),
        ("cli_files:input_file", "sdk:input_file"),
        ("cli_support:Model", "sdk:ModelArgument"),
        ("cli_support:progress_bar", "sdk:progress_bar"),
        ("errors:describe", "sdk:describe"),
        ("executor:InlineExecutor", "executors.inline:InlineExecutor"),
        ("long_texts:enough_of", "sdk:prefix_over_limit"),
        ("media:without_alpha", "sdk:without_alpha"),
        ("models:hub_revision", "sdk:hub_revision"),
        ("noise_scope:NoiseScope", "sdk:NoiseScope"),
        ("platform:switched", "sdk:switched"),
        ("probe:Probes", "sdk:Probes"),
        ("process:ProcessExecutor", "executors.process:ProcessExecutor"),
        ("registry:Registry", "startup.registry:Registry"),
        ("remote:RemoteExecutor", "sdk:SupervisedExecutor"),
        ("request:ChatRequest", "kinds.chat:ChatRequest"),
        ("request:Lora", "kinds.visual:Lora"),
        ("scheduler:Scheduler", "schedulers.fcfs:Scheduler"),
        ("settings:load_settings", "startup.settings_sources:load_settings"),
        ("stage:serve", "sdk:run_worker"),
    ],
)
def test_a_name_that_has_moved_is_still_found_in_its_old_module(old, new):
    module, _, name = old.partition(":")
    assert getattr(importlib.import_module(f"omni_core.{module}"), name) is pkgutil.resolve_name(f"omni_core.{new}")
