"""The quick part of the study of planted faults. `benchmarks/parity_study.py` runs all of it."""

import importlib
from pathlib import Path

import pytest

from omni_parity.report.text import as_text


@pytest.mark.parametrize("model", ["flux", "minilm"])
def test_a_quick_part_of_the_study(model, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    study = importlib.import_module("parity_study")
    trials = []
    for group, stride in (("faults", 2), ("held_out", 2), ("outside_ops", 3), ("harmless", 3)):
        quick = [trial for trial in study.trials_of(group) if trial.model in ("flux", "minilm")]
        trials += [trial for trial in quick[::stride] if trial.model == model]

    for trial in study.in_order_of_reference(trials):
        report, _ = study.run(trial)
        explanation = f"{trial.name}\n{as_text(report)}"
        if trial.kind is None:
            assert report.verdict in ("identical", "rounding"), explanation
        else:
            assert report.verdict == "differs", explanation
            assert trial.is_named_by(report.causes[0]), explanation
