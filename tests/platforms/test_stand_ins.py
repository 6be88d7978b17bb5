"""The CUDA and NPU platforms with no hardware: `sim` computes, behind stand-ins of `torch.cuda` and `torch.npu`.

A stand-in takes only the names and arguments that the real module's source defines.
"""

import ast
import inspect
import os
import pickle
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from omni_core import GeneratorNoise, Omni, SetupError
from omni_core.testing import Conformance
from omni_cuda import platform as cuda
from omni_npu import platform as npu
from omni_sim import backend
from support.pictures import Spy, ask, assert_like_stock, stock

TORCH_NPU = Path(sys.prefix, "torch-npu/torch_npu/npu")  # `make test` unpacks it there
OUT_OF_MEMORY = {
    "cuda": "CUDA out of memory. Tried to allocate {} bytes. GPU 0 has a total capacity of 4.00 GiB",
    "npu": "NPU out of memory. Tried to allocate {} bytes (NPU 0; 4.00 GiB total capacity; 4.00 GiB free)",
}
# The functions of the vendor's module that the checks must reach, so that the stand-in tries their signatures.
CALLED_ON_BOTH = {
    *("set_device", "synchronize", "empty_cache", "mem_get_info", "is_bf16_supported"),
    *("get_rng_state", "set_rng_state", "manual_seed"),
}
CALLED_ON_ONE = {"cuda": {"is_available", "device_count", "get_device_name", "get_device_properties"}, "npu": set()}


@cache
def npu_definitions(module="__init__"):
    """The top-level names of a module of torch_npu.npu, with those that it imports from its neighbours."""
    found = {}
    path = TORCH_NPU / f"{module}.py"
    for node in ast.parse(path.read_text()).body if path.exists() else ():
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            found[node.targets[0].id] = node.value
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and module == "__init__":
            theirs, names = npu_definitions(node.module), [alias.name for alias in node.names]
            if names == ["*"]:
                names = ast.literal_eval(theirs["__all__"]) if "__all__" in theirs else theirs
            found |= {name: theirs[name] for name in names if name in theirs}
    return found


def npu_signature(name):
    arguments, kind = npu_definitions()[name].args, inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = [inspect.Parameter.empty] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(arguments.args, defaults, strict=True)
    return inspect.Signature([inspect.Parameter(argument.arg, kind, default=default) for argument, default in pairs])


def cuda_device_properties(**values):
    """Stands in for a GPU's properties. A build of torch without CUDA has their names only in its type stub."""
    stub = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    declared = re.search(r"class _CudaDeviceProperties:.*?\n\n", stub, re.S)[0]
    return SimpleNamespace(**{name: value for name, value in values.items() if f" {name}:" in declared})


def npu_switches(owner, **values):
    """Stands in for `torch.npu.matmul` or `torch.npu.conv`, with those switches that its class can get and set."""
    config_class = npu_definitions("npu_config")[npu_definitions()[owner].func.attr]
    methods = {method.name: ast.unparse(method) for method in config_class.body}
    switches = SimpleNamespace()
    for name, value in values.items():
        if f"name == '{name}'" in methods["__getattr__"] and f"name == '{name}'" in methods["__setattr__"]:
            setattr(switches, name, value)
    return switches


class StandIn:
    """A vendor's module. Each call must fit the real function's signature, and is then answered by sim's driver."""

    def __init__(self, signature_of):
        self.signature_of = signature_of
        self.signatures = {}  # of the functions that were asked for
        self.bfloat16 = True
        self.behaviour = {
            **vars(backend.driver),
            "get_device_name": lambda index: f"Card {index}",
            "is_bf16_supported": lambda: self.bfloat16,
            "get_device_properties": lambda index: cuda_device_properties(
                multi_processor_count=108, max_threads_per_multi_processor=2048
            ),
        }

    def __getattr__(self, name):
        if name not in self.signatures:
            self.signatures[name] = self.signature_of(name)

        def call(*args, **kwargs):
            self.signatures[name].bind(*args, **kwargs)
            return self.behaviour[name](*args, **kwargs)

        return call


def write_torch_npu(folder, devices):
    """A torch_npu for the child process that lists the devices. It has two of the real one's functions."""
    assert {"device_count", "get_device_name"} <= npu_definitions().keys()
    (folder / "torch_npu.py").write_text(
        "import torch, types\n"
        "print('[INFO] CANN says hello')\n"
        f"torch.npu = types.SimpleNamespace(device_count=lambda: {devices}, get_device_name='Card {{}}'.format)"
    )


@pytest.fixture(params=["cuda", "npu"])
def vendor(request, monkeypatch, tmp_path):
    """The platform's name, and its stand-in."""
    name = request.param
    if name == "cuda":
        kind = cuda.CudaPlatform
        stand_in = StandIn(lambda name: inspect.signature(getattr(torch.cuda, name)))
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    else:
        if not TORCH_NPU.exists():
            pytest.skip("torch-npu's source is not unpacked; `make test` does that")
        kind = npu.NpuPlatform
        stand_in = StandIn(npu_signature)
        stand_in.matmul = npu_switches("matmul", allow_hf32=False)
        stand_in.conv = npu_switches("conv", allow_hf32=True)
        # Discovery runs in a child process, which gets a torch and a torch_npu of a few lines.
        (tmp_path / "torch.py").touch()
        write_torch_npu(tmp_path, devices=2)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(npu.import_guard, "is_installed", lambda: True)
        monkeypatch.setattr(npu.import_guard, "hide", lambda: None)
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__spec__=None))

    def check_room(index, size):
        if size > 2**32:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY[name].format(size))

    make_generator = GeneratorNoise.__init__
    monkeypatch.setattr(GeneratorNoise, "__init__", lambda self, name, seed, _: make_generator(self, name, seed, "cpu"))
    monkeypatch.setattr(backend.driver, "check_room", check_room)
    monkeypatch.setattr(kind, "module", stand_in)
    monkeypatch.setattr(kind, "device", lambda self, index: torch.device("sim", index))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return name, stand_in


def test_conformance_calls_every_name_as_its_source_defines_it(vendor):
    name, stand_in = vendor
    kit = Conformance(f"{name}:1")
    results = [kit.run(check) for check in kit.names if not re.match("op: (?!linear)|runner: (?!ddpm)", check)]
    assert [result for result in results if not result.passed] == []
    assert results[0].detail == "Card 0, Card 1"
    assert set(stand_in.signatures) >= CALLED_ON_BOTH | CALLED_ON_ONE[name]


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_auto_takes_it_and_holds_its_switches_while_a_batch_runs(vendor, tiny, allow_tf32):
    name, stand_in = vendor

    def switches():
        if name == "npu":
            return stand_in.matmul.allow_hf32, stand_in.conv.allow_hf32
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen = set()
    request = ask("ddpm", 1)
    spy = Spy(lambda denoiser: denoiser.register_forward_pre_hook(lambda *_: seen.add(switches())))
    with Omni(tiny["ddpm"], probes=[spy], allow_tf32=allow_tf32) as omni:
        results = omni.generate([request, ask("ddpm", 1, generator_device="device")])
    assert omni.engine.platform.name == name
    assert seen == {(allow_tf32, allow_tf32)}
    assert switches() == (False, True)  # as they were before
    assert results[1].generator_device == {"cuda": "cuda-a100", "npu": "npu"}[name]
    assert_like_stock(stock(tiny["ddpm"]), [request], results[:1])


def test_a_card_without_bfloat16(vendor, tiny):
    name, stand_in = vendor
    stand_in.bfloat16 = False
    with pytest.raises(SetupError, match="has no bfloat16; use float32 or float16"):
        Omni(tiny["ddpm"], platform=name, dtype="bfloat16")


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_npus_are_listed_once_for_an_engine_and_its_workers(vendor, tmp_path):
    platform = npu.NpuPlatform()
    assert platform.discover() == ["Card 0", "Card 1"]
    (tmp_path / "torch_npu.py").write_text("raise ImportError('asked again')")
    assert pickle.loads(pickle.dumps(platform)).discover() == ["Card 0", "Card 1"]
    with pytest.raises(SetupError, match="asked again"):
        npu.NpuPlatform().discover()


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_a_machine_where_no_npu_is_visible_says_what_to_do(vendor, tmp_path):
    write_torch_npu(tmp_path, devices=0)
    with pytest.raises(SetupError, match="run `npu-smi info`"):
        npu.NpuPlatform().discover()
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,0"  # the fixture has put a copy in place of the real environment
    with pytest.raises(SetupError, match=r"ASCEND_RT_VISIBLE_DEVICES is '1,0'; set it to .* from lowest to highest"):
        npu.NpuPlatform().discover()
