"""Real models on torchax. torch has room for one third-party device, so these tests need a process of their own."""

import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import omni_jax
import pytest
import torch
from torch.nn import functional as F

from omni_parity.report.text import as_text
from omni_parity.target import Target

aten = torch.ops.aten
DDPM = "google/ddpm-cifar10-32"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REQUESTS = {
    DDPM: {"seed": 0, "num_inference_steps": 3},
    SMOL: {"messages": [{"role": "user", "content": "Name a river."}], "temperature": 0, "max_tokens": 4},
    MINILM: {"input": "The river runs under the old bridge."},
}


@cache
def on_cpu(model):
    """The CPU's output, and its recording."""
    with Target(model, platform="cpu") as reference:
        [result] = reference.omni.generate([REQUESTS[model]])
        return result.outputs[0], reference.record([(REQUESTS[model], {})], 2e8)


@pytest.fixture(scope="module")
def minilm():
    with Target(MINILM, platform="jax") as target:
        yield target


def outputs_after_parity(model, target):
    """The outputs on torchax and on the CPU, once parity has called their difference rounding."""
    expected, recording = on_cpu(model)
    report = target.check(recording)
    assert report.verdict == "rounding", as_text(report)
    assert report.cases[0].checked.module_outputs > 100
    assert report.cases[0].checked.ops > 50
    assert not [row for row in report.cases[0].setup if row.name.startswith(("weight.", "the form of"))]
    [result] = target.omni.generate([REQUESTS[model]])
    return result.outputs[0], expected


def test_minilm_is_within_1e_4_of_the_cpu(minilm):
    output, expected = outputs_after_parity(MINILM, minilm)
    assert np.abs(output.embedding - expected.embedding).max() < 1e-4


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ddpm_is_within_one_grey_level_of_the_cpu():
    with Target(DDPM, platform="jax") as target:
        output, expected = outputs_after_parity(DDPM, target)
    assert np.abs(np.asarray(output.image, int) - np.asarray(expected.image, int)).max() <= 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_smollm2_gives_the_greedy_tokens_of_the_cpu():
    with Target(SMOL, platform="jax", max_model_len=128) as target:
        output, expected = outputs_after_parity(SMOL, target)
    assert output.token_ids == expected.token_ids


@contextmanager
def planted(op, change):
    """Replace one of torchax's own kernels. `change` gets that kernel, and then the call's arguments."""
    import torchax

    operator = torchax.default_env()._get_op_or_decomp(op)
    kernel = operator.func
    operator.func = lambda *args, **kwargs: change(kernel, *args, **kwargs)
    try:
        yield
    finally:
        operator.func = kernel


def through_bfloat16(kernel, x, weight, *rest, **options):
    return kernel(x.astype("bfloat16").astype(x.dtype), weight.astype("bfloat16").astype(x.dtype), *rest, **options)


# The op in parity's report, with the op in torchax's table and what becomes of its kernel.
FAULTS = {
    "gelu": (aten.gelu.default, lambda kernel, x, **_: kernel(x, approximate="tanh")),
    "layer_norm": (aten.native_layer_norm.default, lambda kernel, *args: kernel(*args[:4], 1e-3)),
    "linear": (F.linear, through_bfloat16),
    "embedding": (aten.embedding.default, lambda kernel, table, ids, *rest: kernel(table, ids // 2 * 2, *rest)),
    "scaled_dot_product_attention": (
        F.scaled_dot_product_attention,
        lambda kernel, query, *rest, **options: kernel(query * 1.05, *rest, **options),
    ),
}


@pytest.mark.parametrize("op", FAULTS)
def test_a_fault_inside_torchax_is_found_and_proved_and_is_the_only_cause(op, minilm):
    with planted(*FAULTS[op]):
        report = minilm.check(on_cpu(MINILM)[1])
    assert [cause.op for cause in report.causes] == [op], as_text(report)
    assert report.causes[0].gap_closed > 0.99


def test_a_reproducer_sets_torchax_up(minilm, tmp_path):
    with planted(*FAULTS["gelu"]):
        [cause] = minilm.check(on_cpu(MINILM)[1], tmp_path).causes
    assert (cause.reproduces, cause.reproducer_error) == (False, None)  # the fault was planted only in this process

    with_fault = (
        "import runpy, sys; from test_models import FAULTS, planted; import omni_jax.backend\n"
        "with planted(*FAULTS['gelu']): runpy.run_path(sys.argv[1])"
    )
    process = subprocess.run(
        [sys.executable, "-c", with_fault, cause.reproducer], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout[:14]) == (1, "relative error"), process.stderr


def test_the_plugin_is_small_and_uses_only_public_names():
    source = "".join(path.read_text() for path in Path(omni_jax.__file__).parent.glob("*.py"))
    assert len(source.splitlines()) < 200
    assert "omni_parity" not in source
    assert "from omni_core." not in source.replace("from omni_core.sdk import", "")
