"""The CUDA and NPU platforms with no hardware: `sim` computes, behind stand-ins of `torch.cuda` and `torch.npu`.

A stand-in takes only the names and arguments that the real module's source defines.
"""

import ast
import inspect
import os
import pickle
import re
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch.nn import functional as F

from omni_core import DeviceOutOfMemoryError, GeneratorNoise, ImageRequest, Omni, Settings, SetupError, get_platform
from omni_core.sdk import switched, transfers as sdk_transfers
from omni_core.testing import Conformance
from omni_cuda import platform as cuda
from omni_npu import host_kernels, platform as npu
from omni_sim import backend, graphs, transfers
from support.pictures import Spy, ask, assert_like_stock, grey_levels, stock, stock_picture
from support.texts import Stock

TORCH_NPU = Path(sys.prefix, "torch-npu/torch_npu/npu")  # `make test` unpacks it there
OUT_OF_MEMORY = {
    "cuda": "CUDA out of memory. Tried to allocate {} bytes. GPU 0 has a total capacity of 4.00 GiB",
    "npu": "NPU out of memory. Tried to allocate {} bytes (NPU 0; 4.00 GiB total capacity; 4.00 GiB free)",
}
# The functions of the vendor's module that the checks must reach, so that the stand-in tries their signatures.
CALLED_ON_BOTH = {
    *("set_device", "synchronize", "empty_cache", "mem_get_info", "is_bf16_supported"),
    *("get_rng_state", "set_rng_state", "manual_seed", "Stream", "stream", "current_stream"),
}
CALLED_ON_ONE = {
    "cuda": {"is_available", "device_count", "get_device_name", "get_device_properties"},
    "npu": {"set_compile_mode", "use_compatible_impl"},
}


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
    definition = npu_definitions()[name]
    if isinstance(definition, ast.ClassDef):
        has_new = any(getattr(node, "name", None) == "__new__" for node in definition.body)
        return without_first(method_signature(definition, "__new__" if has_new else "__init__"))
    return function_signature(definition)


def without_first(signature):
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def method_signature(definition, name):
    [method] = [node for node in definition.body if getattr(node, "name", None) == name]
    return function_signature(method)


def function_signature(definition):
    arguments, kind = definition.args, inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = [inspect.Parameter.empty] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(arguments.args, defaults, strict=True)
    return inspect.Signature([inspect.Parameter(argument.arg, kind, default=default) for argument, default in pairs])


def cuda_device_properties(**values):
    """Stands in for a GPU's properties. A build of torch without CUDA has their names only in its type stub."""
    stub = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    declared = re.search(r"class _CudaDeviceProperties:.*?\n\n", stub, re.S)[0]
    return SimpleNamespace(**{name: value for name, value in values.items() if f" {name}:" in declared})


class NpuSwitches:
    """Stands in for `torch.npu.matmul`, `conv` or `config`. It takes only the switches that the real class can set."""

    def __init__(self, owner, **values):
        config_class = npu_definitions("npu_config")[npu_definitions()[owner].func.attr]
        [setter] = [ast.unparse(method) for method in config_class.body if method.name == "__setattr__"]
        vars(self).update(values, setter=setter, writes=0)

    def __setattr__(self, name, value):
        assert f"name == '{name}'" in self.setter
        vars(self).update({name: value, "writes": self.writes + 1})


class Stream:
    """A vendor's stream, which notes what it is asked to do. An event is the name of the stream that recorded it."""

    def __init__(self, name, log):
        self.name = name
        self.log = log

    def wait_stream(self, stream):
        self.log.append(f"{self.name} waits for {stream.name}")

    def record_event(self):
        self.log.append(f"{self.name} records an event")
        return self.name

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for the event of {event}")


class StandIn:
    """A vendor's module. Each call must fit the real function's signature, and is then answered by sim's driver."""

    def __init__(self, signature_of):
        self.signature_of = signature_of
        self.signatures = {}  # of the functions that were asked for
        self.bfloat16 = True
        self.log = []  # of the streams, and of the options that are set
        self.current = Stream("compute", self.log)
        self.behaviour = {
            **vars(backend.driver),
            "get_device_name": lambda index: f"Card {index}",
            "is_bf16_supported": lambda including_emulation=None: self.bfloat16 or self.emulates(including_emulation),
            "CUDAGraph": graphs.SimGraph,
            "NPUGraph": graphs.SimGraph,
            "Stream": lambda device=None: Stream("side", self.log),
            "stream": lambda stream: switched(self, current=stream),
            "current_stream": lambda device=None: self.current,
            "set_compile_mode": lambda jit_compile: self.log.append(f"jit_compile={jit_compile}"),
            "use_compatible_impl": lambda enabled: self.log.append(f"compatible={enabled}"),
            "get_device_properties": lambda index: cuda_device_properties(
                multi_processor_count=108, max_threads_per_multi_processor=2048
            ),
        }

    def emulates(self, asked):
        """Whether bfloat16 counts if it is only emulated. The default is the real function's."""
        if asked is None:
            return self.signatures["is_bf16_supported"].parameters["including_emulation"].default is True
        return asked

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
        stand_in.matmul = NpuSwitches("matmul", allow_hf32=False)
        stand_in.conv = NpuSwitches("conv", allow_hf32=True)
        stand_in.config = NpuSwitches("config")
        monkeypatch.setattr(kind, "torch_extension", None)  # so conformance starts no process, unless a test asks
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
    monkeypatch.setattr(torch.Tensor, "pin_memory", transfers.pin)
    monkeypatch.setattr(kind, "module", stand_in)
    monkeypatch.setattr(kind, "device_type", "sim")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return name, stand_in


def test_conformance_calls_every_name_as_its_source_defines_it(vendor):
    name, stand_in = vendor
    kit = Conformance(f"{name}:1")
    results = [
        kit.run(check) for check in kit.names if not re.match("op: (?!linear)|runner: (?!ddpm$|embedding, bit)", check)
    ]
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
def test_npus_are_listed_once_for_an_engine_and_its_workers(vendor, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_npu")
    platform = npu.NpuPlatform(())
    assert platform.discover() == ["Card 0", "Card 1"]
    (tmp_path / "torch_npu.py").write_text("raise ImportError('asked again')")
    assert pickle.loads(pickle.dumps(platform)).discover() == ["Card 0", "Card 1"]
    with pytest.raises(SetupError, match="asked again"):
        npu.NpuPlatform(()).discover()


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_npus_are_listed_with_no_child_once_torch_npu_is_imported(vendor, tmp_path):
    _, stand_in = vendor
    (tmp_path / "torch_npu.py").write_text("raise ImportError('a child was started')")
    assert npu.NpuPlatform(()).discover() == ["Card 0", "Card 1"]
    stand_in.behaviour["device_count"] = lambda: 0
    with pytest.raises(SetupError, match="run `npu-smi info`"):
        npu.NpuPlatform(()).discover()


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_a_machine_where_no_npu_is_visible_says_what_to_do(vendor, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_npu")
    write_torch_npu(tmp_path, devices=0)
    with pytest.raises(SetupError, match="run `npu-smi info`"):
        npu.NpuPlatform(()).discover()
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,0"  # the fixture has put a copy in place of the real environment
    with pytest.raises(SetupError, match=r"ASCEND_RT_VISIBLE_DEVICES is '1,0'; set it to .* from lowest to highest"):
        npu.NpuPlatform(()).discover()


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_activating_an_npu_turns_its_compiler_off_and_the_exact_gelu_on(vendor):
    _, stand_in = vendor
    npu.NpuPlatform(()).activate(Settings())
    assert stand_in.log == ["jit_compile=False", "compatible=True"]
    assert stand_in.config.allow_internal_format is False

    stand_in.log.clear()
    os.environ["TORCH_NPU_USE_COMPATIBLE_IMPL"] = "0"  # the user's own choice stands
    npu.NpuPlatform(()).activate(Settings())
    assert stand_in.log == ["jit_compile=False"]


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
@pytest.mark.parametrize(("level", "used"), [("0", "0"), ("2", "1")])
def test_the_npus_task_queue_is_kept_from_the_level_at_which_a_refusal_is_fatal(vendor, monkeypatch, level, used):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", level)
    npu.NpuPlatform(()).activate(Settings())
    assert os.environ["TASK_QUEUE_ENABLE"] == used


@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_hf32_is_written_only_where_it_changes(vendor):
    _, stand_in = vendor
    first, second = (npu.NpuPlatform(()).precision(Settings()) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)  # the blocks of two engines overlap like this
        assert stand_in.conv.allow_hf32 is False
    assert stand_in.conv.allow_hf32 is True
    assert (stand_in.matmul.writes, stand_in.conv.writes) == (0, 2)


@pytest.mark.parametrize("vendor", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "GET was unable to find an engine to execute this computation",
    ],
)
@pytest.mark.parametrize(("free", "kind"), [(2**28, DeviceOutOfMemoryError), (2**35, type(None))])
def test_a_library_that_cannot_start_is_out_of_memory_only_on_a_full_gpu(vendor, text, free, kind):
    _, stand_in = vendor
    stand_in.behaviour["mem_get_info"] = lambda: (free, 80 * 2**30)
    assert type(cuda.CudaPlatform(()).translate_error(RuntimeError(text))) is kind


# Pinned memory and the side stream


def test_a_refusal_to_pin_gives_the_tensor_and_one_warning(vendor, monkeypatch, caplog):
    def refuse(tensor):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    monkeypatch.setattr(sdk_transfers, "_has_warned_of_pinning", False)
    platform = get_platform(vendor[0])
    tensor = torch.ones(2)
    assert platform.pin(tensor) is platform.pin(tensor) is tensor
    assert caplog.text.count("cannot be pinned") == 1


def test_the_stand_in_stream_has_only_what_the_real_ones_have():
    for name in ("wait_stream", "record_event", "wait_event"):
        arguments = [None] * len(inspect.signature(getattr(Stream, name)).parameters)
        inspect.signature(getattr(torch.cuda.Stream, name)).bind(*arguments)
        if TORCH_NPU.exists():
            method_signature(npu_definitions()["Stream"], name).bind(*arguments)


STARTED = ["side waits for compute", "side copies", "side records an event"]


@pytest.fixture
def start_copy(vendor, monkeypatch):
    """Starts to copy one tensor on a side stream, and has the stand-in's log note the copy and `record_stream` too."""
    name, stand_in = vendor

    def copy(target, source):
        stand_in.log.append(f"{stand_in.current.name} copies")
        return target.copy_(source)

    monkeypatch.setitem(backend.kernels, torch.ops.aten.copy_.default, copy)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: stand_in.log.append(f"held for {stream.name}"))
    return lambda: get_platform(name).side_stream(1).start_copy([torch.nn.Parameter(torch.ones(2))])


def test_a_copy_waits_for_its_memory_and_the_device_waits_for_the_copy(vendor, start_copy):
    _, stand_in = vendor
    backend.driver.reset_counters()
    wait = start_copy()
    assert stand_in.log == STARTED
    [copy] = wait()
    del wait
    assert stand_in.log == [*STARTED, "compute waits for the event of side"]
    assert not backend.driver.counters().syncs
    assert (copy.device, copy.requires_grad, copy.tolist()) == (torch.device("sim", 1), False, [1, 1])


def test_a_copy_that_nobody_waits_for_is_waited_for_before_its_memory_is_freed(vendor, start_copy):
    _, stand_in = vendor
    allocated = backend.driver.memory_allocated
    before = allocated(1)
    stand_in.current.wait_event = lambda event: stand_in.log.append(allocated(1) - before)
    start_copy()
    assert stand_in.log == [*STARTED, 8]
    assert allocated(1) == before


def test_a_copy_that_another_stream_reads_is_held_for_it(vendor, start_copy):
    _, stand_in = vendor
    wait = start_copy()
    stand_in.current = Stream("other", stand_in.log)
    wait()
    assert stand_in.log[-2:] == ["other waits for the event of side", "held for other"]


# The CPU in a process that has imported torch_npu


def npu_geglu(x, dim=-1, approximate=1):
    refuse_the_host(x)
    values, gate = x.chunk(2, dim)
    return values * F.gelu(gate, approximate="tanh"), None


def npu_rms_norm(x, gamma, epsilon=1e-6):
    refuse_the_host(x)
    return F.rms_norm(x, gamma.shape, gamma, epsilon), None


def refuse_the_host(x):
    if x.is_cpu:
        raise NotImplementedError("Could not run an op of torch_npu with arguments from the 'CPU' backend")


def show_torch_npu_to_diffusers(monkeypatch):
    """Do what importing diffusers does where torch_npu is not hidden."""
    torch_npu = SimpleNamespace(__spec__=None, npu_geglu=npu_geglu, npu_rms_norm=npu_rms_norm)
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    monkeypatch.setattr(diffusers.utils.import_utils, "_torch_npu_available", True)
    monkeypatch.setattr(diffusers.models.activations, "torch_npu", torch_npu, raising=False)


@pytest.mark.parametrize("name", ["sd", "qwen"])  # the first calls `npu_geglu`, and the second `npu_rms_norm`
def test_a_cpu_engine_gives_the_same_picture_beside_torch_npu(tiny, monkeypatch, name):
    request = ImageRequest(prompt="a cat", width=16, height=16, seed=1, num_inference_steps=2)
    pipeline = stock(tiny[name])
    expected = stock_picture(pipeline, request)
    show_torch_npu_to_diffusers(monkeypatch)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        stock_picture(pipeline, request)
    with Omni(tiny[name], platform="cpu", tuned=False) as omni:
        [result] = omni.generate([request])
    assert grey_levels(result.images[0], expected) <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_layers_that_call_torch_npu_keep_their_bits_on_the_host(monkeypatch, dtype):
    norm = diffusers.models.normalization.RMSNorm(8, eps=1e-2, bias=True)
    torch.nn.init.normal_(norm.weight)
    layers = torch.nn.Sequential(diffusers.models.activations.GEGLU(8, 8), norm).to(dtype)
    x = torch.randn(3, 8, dtype=dtype)
    expected = layers(x)
    show_torch_npu_to_diffusers(monkeypatch)
    host_kernels.install()
    assert torch.equal(layers(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["npu"], indirect=True)
def test_conformance_computes_the_cpus_outputs_where_torch_npu_is_hidden(vendor, tmp_path, monkeypatch):
    show_torch_npu_to_diffusers(monkeypatch)
    monkeypatch.setattr(host_kernels, "install", lambda: None)  # so the CPU cannot run the model in this process
    monkeypatch.setattr(npu.NpuPlatform, "torch_extension", "torch_npu")
    # The child finds an installed torch_npu, which torch and diffusers would both import.
    (tmp_path / "torch.py").unlink()
    (tmp_path / "torch_npu.py").write_text("raise SystemExit('the child imported torch_npu')")
    metadata = tmp_path / "torch_npu-2.13.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: torch-npu\nVersion: 2.13.0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    monkeypatch.syspath_prepend(tmp_path)

    kit = Conformance("npu")
    result = kit.run("runner: stable_diffusion")
    kit.close()
    assert (result.passed, result.detail) == (True, "compared pixels")


def test_a_graph_is_captured_with_the_vendors_own_names(vendor):
    name, _ = vendor
    total = torch.zeros(1, device="sim")
    launch = get_platform(name).kernels().capture_graph(0, lambda: total.add_(1))
    total.zero_()
    launch()
    launch()
    assert total.item() == 2


def test_a_language_model_with_neither_triton_nor_a_compiler(vendor, llama, monkeypatch, caplog):
    """CUDA tries each of its fast paths, says which are off, and answers. The NPU tries none."""
    name, _ = vendor
    monkeypatch.setitem(sys.modules, "triton", None)  # this makes importing it fail
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, inputs: 1 / 0))
    with Omni(llama, platform=name) as omni:
        [result] = omni.chat("Hi", max_tokens=8, temperature=0)
    torch.compiler.reset()
    assert result.token_ids == Stock(llama).tokens("Hi", 8)
    for path in ("products of few rows in Triton", "compiled blocks", "decoding graphs"):
        assert (f"{path!r} is off" in caplog.text) == (name == "cuda")
    assert ("import of triton halted" in result.fast_paths.get("products of few rows in Triton", "")) == (
        name == "cuda"
    )
    assert result.fast_paths["decoding graphs"].startswith("off")
    with pytest.raises(SetupError, match="device_graphs cannot be used"):
        Omni(llama, platform=name, device_graphs=True, compile=False)
