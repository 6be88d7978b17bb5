"""What `omni conformance` offers for a vendor's daily work."""

import json
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_core import Omni
from omni_core.testing import Conformance, op_checks
from omni_sim import backend
from omni_sim.platform import SimPlatform
from support.lazy_platform import run_on_lazy
from support.pictures import grey_levels

aten = torch.ops.aten


@pytest.fixture
def conformance(exit_status_of, capsys, tmp_path):
    """Runs the command on sim, and gives its exit status, what it printed, and its JSON."""

    def run(*flags):
        capsys.readouterr()
        path = tmp_path / "report.json"
        status = exit_status_of("conformance", "--platform", "sim", "--json", path, *flags)
        printed = capsys.readouterr()
        return status, printed.out + printed.err, json.loads(path.read_text()) if path.exists() else None

    return run


def names(report):
    return [check["name"] for check in report["checks"]]


def test_only_takes_names_parts_of_names_and_wildcards(conformance):
    status, _, report = conformance("--only", "op: gelu", "--only", "SOFTMAX", "--only", "conv*stride")
    assert (status, names(report)) == (0, ["op: conv2d, stride 2", "op: softmax", "op: log_softmax", "op: gelu"])
    status, printed, _ = conformance("--only", "op: sofmax")
    assert status == 2
    assert "no check matches 'op: sofmax'; try 'op: softmax'" in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_expected_failures_pass_until_they_are_mended(conformance, encoding, tmp_path):
    known = tmp_path / "known.txt"
    known.write_bytes("# Known faults\r\n\r\n op:\xa0attention  # it omits 1/√d\r\n".encode(encoding))
    flags = ["--only", "op: attention", "--expected-failures", known]
    status, printed, report = conformance(*flags, "--sim-faults", "scale_omitted")
    assert (status, report["checks"][0]["status"]) == (0, "xfail")
    assert "xfail  it omits 1/√d" in printed
    status, printed, _ = conformance(*flags)
    assert status == 1
    assert "expected to fail, but passed: op: attention" in printed


def test_one_cause_is_printed_once_with_its_traceback(conformance, monkeypatch, tmp_path):
    def synchronize(self, index):
        raise NotImplementedError("<b>no queue</b>")

    monkeypatch.setattr(SimPlatform, "synchronize", synchronize)
    status, printed, report = conformance("--only", "op: conv", "--tracebacks", "--html", tmp_path / "report.html")
    assert status == 1
    assert printed.count("Fix: write or correct `synchronize`") == printed.count("Traceback") == 1
    assert "failed: op: conv1d and 6 more for the same cause" in printed
    assert all("in synchronize" in check["traceback"] for check in report["checks"])
    page = (tmp_path / "report.html").read_text()
    assert page.count('class="cause') == 1
    assert "<b>no queue" not in page


def test_the_log_of_loading_stays_out_of_the_results(conformance):
    status, printed, _ = conformance("--only", "runner: embedding", "--enforce-eager")  # for other tiny models
    assert status == 0
    assert "omni:" not in printed


def test_results_are_saved_as_they_come(conformance, monkeypatch, tmp_path):
    def crash(name, subject):
        raise SystemExit(139)

    monkeypatch.setattr(op_checks, "check_op", crash)
    _, _, report = conformance("--only", "pickling", "--only", "op: silu")
    assert (names(report), report["not_run"], report["passed"]) == (["pickling"], ["op: silu"], False)


class BreaksTheHost(TorchFunctionMode):
    is_on = True

    def __torch_function__(self, op, types, args=(), kwargs=None):
        if self.is_on and op is torch.Tensor.double:
            raise RuntimeError("this backend has no float64")
        return op(*args, **(kwargs or {}))


def test_the_kits_own_code_runs_with_the_backend_off_and_is_told_apart(conformance, monkeypatch):
    mode = BreaksTheHost()
    monkeypatch.setattr(SimPlatform, "context", lambda self: mode)
    status, printed, report = conformance("--only", "op: silu")
    assert (status, report["checks"][0]["status"]) == (1, "KIT")
    assert "the kit's own code failed on the host" in printed
    assert "the kernel that raised it" not in printed

    @contextmanager
    def host_context(self):
        with monkeypatch.context() as patch:
            patch.setattr(mode, "is_on", False)
            yield

    monkeypatch.setattr(SimPlatform, "host_context", host_context)
    assert conformance("--only", "op: silu")[0] == 0


@pytest.mark.parametrize(
    ("op", "check", "cause"),
    [
        (aten.fill_.Scalar, "aliasing: writes through views", "`x.t()[0].fill_(3)`, x is not"),
        (aten.index_copy_.default, "in place: indexing", "`x.index_copy_(0, rows, y[:2])`, x is"),
        (aten.relu_.default, "in place: arithmetic", "`F.relu(x, inplace=True)`"),
    ],
)
def test_a_write_that_is_dropped_fails(op, check, cause, monkeypatch):
    monkeypatch.setitem(backend.kernels, op, lambda x, *rest: x)
    result = Conformance("sim").run(check)
    assert not result.passed
    assert cause in result.detail


def test_on_lazy_the_checks_find_its_real_bugs():
    script = """
        from omni_core.testing import Conformance

        kit = Conformance("lazy", plugins=[lazy_platform])
        for result in kit.run_all(kit.select(["reading values", "op: linear", "health probe", "runner: ddpm"])):
            print(result.name, result.passed, result.detail)
    """
    reading, health, linear, runner = run_on_lazy(script).splitlines()
    assert reading.startswith("reading values False `torch.stack(list(x)).cpu().numpy()` gives other values")
    assert health.startswith("health probe True")
    assert linear.startswith("op: linear True")
    assert "autocast" not in runner


def test_a_census_lists_what_a_model_needs_and_the_host_ops_that_get_it_running(conformance, tiny, monkeypatch):
    def missing(*arguments):
        raise NotImplementedError("no kernel for this op")

    monkeypatch.setitem(backend.kernels, aten.silu.default, missing)
    monkeypatch.setitem(backend.kernels, aten.upsample_nearest2d.default, missing)
    status, printed, report = conformance("--model", tiny["ddpm"], "--sim-faults", "group_norm_eps")
    assert status == 1, printed
    ops = {usage["op"]: usage for usage in report["census"]["ops"]}
    failing = {name: usage["status"] for name, usage in ops.items() if usage["status"] in ("missing", "wrong")}
    assert failing == {"silu": "missing", "interpolate": "missing", "group_norm": "wrong"}
    assert ops["conv2d"]["status"] == "right"
    assert any(inputs.startswith("float32[1, 3, 16, 16], float32[") for inputs in ops["conv2d"]["inputs"])
    assert sum(usage["share_of_time"] for usage in ops.values()) == pytest.approx(1)

    host_ops = report["census"]["host_ops"]
    assert f"--host-ops {host_ops}" in printed
    request = {"seed": 0, "num_inference_steps": 2}
    with Omni(tiny["ddpm"], platform="sim", sim_faults="group_norm_eps", host_ops=host_ops) as on_device:
        picture = on_device.generate(request)[0].images[0]
    with Omni(tiny["ddpm"], platform="cpu") as on_cpu:
        assert grey_levels(picture, on_cpu.generate(request)[0].images[0]) <= 1


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_census_of_a_text_model_on_a_sound_device(name, conformance, request):
    status, printed, report = conformance("--model", request.getfixturevalue(name), "--dtype", "bfloat16")
    assert (status, report["census"]["host_ops"]) == (0, ""), printed
    assert "none is missing or wrong" in printed
    [linear] = [usage for usage in report["census"]["ops"] if usage["op"] == "linear"]
    assert linear["inputs"][0].startswith("bfloat16[")
