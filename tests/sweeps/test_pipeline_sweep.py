"""Every pipeline class gives stock's result or a clear refusal, as docs/supported-pipelines.md says."""

import diffusers
import pytest

from sweeps import must_match
from sweeps.pipeline_check import check_class
from sweeps.pipeline_classes import buildable_names, installed_names
from sweeps.pipeline_table import FAULTY, TABLE, count, render, row_for, rows_in

SAMPLE = {
    "CogVideoXPipeline",
    "DiTPipeline",
    "IFImg2ImgPipeline",
    "KandinskyV22PriorPipeline",
    "LattePipeline",
    "SanaPipeline",
    "StableDiffusionAdapterPipeline",
    "ZImagePipeline",
}
CLASSES = [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.slow) for name in buildable_names()]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_matches_stock_or_is_refused(name, tmp_path):
    verdict = check_class(name, tmp_path)
    assert verdict.faults == {}
    assert verdict.matched or name not in must_match.PIPELINES
    assert row_for(name, verdict) == rows_in(TABLE.read_text())[name]


def test_the_sample_and_each_class_that_must_match_are_in_the_sweep():
    assert set(buildable_names()) >= SAMPLE | must_match.PIPELINES


@pytest.mark.slow
def test_the_table_covers_enough_classes():
    page = TABLE.read_text()
    rows = rows_in(page)
    assert list(rows) == buildable_names()
    assert set(rows) <= set(installed_names())
    assert count(rows, FAULTY) == 0
    assert len({getattr(diffusers, name).__module__.rpartition(".")[0] for name in rows}) >= 50  # families
    assert page == render(rows)
