"""Most architectures run under `bit_exact` and give stock's result. The others name the op that has no definition."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

from omni_core import Omni, OmniError
from omni_diffusers.tiny import save_tiny
from support.pictures import grey_levels, stock_class
from sweeps import pipeline_table, text_table
from sweeps.pipeline_classes import build_named
from sweeps.pipeline_inputs import inputs_for, request_for
from sweeps.text_models import save_causal_model, save_encoder

pytestmark = pytest.mark.slow


NAMES = {
    "language model": text_table.matching_types("Language models"),
    "encoder": text_table.matching_types("Embedding models"),
    "pipeline": [
        name
        for name, row in pipeline_table.rows_in(pipeline_table.TABLE.read_text()).items()
        if pipeline_table.MATCHES in row and "Audio" not in name
    ],
}
# With these random weights, their choice of keys has exact ties. torch's `topk` breaks those in no stated order.
_WITH_TIES = ("axk2", "doge", "hy_v4", "qwen4_exp", "qwen4_exp_text")


def _save(family, name, folder):
    """Save a tiny model, and return a request for it."""
    if family == "language model":
        save_causal_model(name, folder)
        return {"prompt": "Over the hills", "max_tokens": 2, "temperature": 0, "logprobs": True}
    if family == "encoder":
        save_encoder(name, folder)
        return {"input": "A cat sat"}
    save_tiny(lambda: build_named(name), folder)
    pipeline = stock_class(folder, "DiffusionPipeline")
    return request_for(pipeline, inputs_for(pipeline)["plain"], 1)


def missing_definition(family, name):
    """What the model lacks, or None if it runs. This raises if it gives another result than the ordinary mode."""
    with tempfile.TemporaryDirectory() as folder:
        request = _save(family, name, Path(folder))
        try:
            with Omni(folder, platform="cpu", bit_exact=True) as omni:
                [exact] = omni.generate([request])[0].outputs
        except OmniError as error:
            named = re.search(r"bit_exact has no definition of (.*?), so", str(error))
            if named is None:
                raise
            return named[1]
        if name in _WITH_TIES:
            return None
        with Omni(folder, platform="cpu", enforce_eager=family == "language model") as omni:
            [ordinary] = omni.generate([request])[0].outputs
    if family == "language model":
        assert exact.logprobs[0].logprob == pytest.approx(ordinary.logprobs[0].logprob, abs=2e-3)
    elif family == "encoder":
        assert np.linalg.norm(exact.embedding - ordinary.embedding) < 1e-3 * np.linalg.norm(ordinary.embedding)
    else:
        assert grey_levels(exact.image or exact.frames, ordinary.image or ordinary.frames) <= 1
    return None


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("family", NAMES)
def test_four_in_five_run(family):
    missing = {name: missing_definition(family, name) for name in NAMES[family]}
    missing = {name: op for name, op in missing.items() if op}
    print(f"{len(NAMES[family]) - len(missing)} of {len(NAMES[family])} run; the others lack: {missing}")
    assert len(missing) <= len(NAMES[family]) / 5
