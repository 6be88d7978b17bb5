"""Plants faults and harmless changes, and counts what parity and two usual tests make of them."""

import argparse
import importlib
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from harness import Report
from parity_trials import REAL, REQUESTS, TINY

from omni_diffusers.tiny import save_tiny
from omni_parity.ops.op_call import tensors_in
from omni_parity.target import Side

GROUPS = ("faults", "held_out", "harmless")
_scratch = tempfile.TemporaryDirectory()


@cache
def folder(model):
    return REAL.get(model) or str(save_tiny(TINY[model], Path(_scratch.name, model)))


def open_side(model, target, **settings):
    platform, dtype = target.split("/")
    return Side(model, platform=platform, dtype=dtype, **settings)


def module_outputs(side, request):
    """Every module's output in a free run, as the tools that dump them have it."""
    outputs, handles = [], []
    for root in side._watcher.modules.values():
        for module in root.modules():
            keep = lambda _, args, output: outputs.extend(t.cpu().float().flatten() for t in tensors_in(output)[:1])  # noqa: E731
            handles.append(module.register_forward_hook(keep))
    side.omni.generate([request], on_error="return")
    for handle in handles:
        handle.remove()
    return outputs


def fails_cosine(ours, theirs):
    return len(ours) != len(theirs) or any(
        a.shape != b.shape
        or not ((a - b).abs().max() < 1e-3 and (a.equal(b) or torch.cosine_similarity(a, b, 0) > 0.99))
        for a, b in zip(ours, theirs, strict=True)
    )


_references = {}


def run(trial, usual_tests=False):
    """Parity's report and, if asked for, whether the per-module test raises an alarm."""
    request, key = (
        REQUESTS[trial.model] | trial.request,
        repr((trial.model, trial.reference, trial.request, usual_tests)),
    )
    if key not in _references:
        _references.clear()
        with open_side(folder(trial.model), trial.reference) as side:
            _references[key] = side.record([(request, {})], 2e8), usual_tests and module_outputs(side, request)
    recording, dumps = _references[key]
    with trial.plant(folder(trial.model)) as (model, settings), open_side(model, trial.candidate, **settings) as side:
        return side.check(recording), usual_tests and fails_cosine(dumps, module_outputs(side, request))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", default=GROUPS, choices=GROUPS)
    parser.add_argument("--only", default="", help="Trials whose name or model has this text.")
    options, table = parser.parse_args(), Report()
    for group in options.groups:
        trials = importlib.import_module(f"parity_trials.{group}").TRIALS
        trials = [trial for trial in trials if options.only in f"{trial.name} {trial.model}"]
        rows = []
        for trial in sorted(trials, key=lambda trial: (trial.model, trial.reference, str(trial.request))):
            started, (report, by_cosine) = time.monotonic(), run(trial, usual_tests=True)
            [case], first = report["cases"], next(iter(report["causes"]), None)
            alarm = report["verdict"] == "differs" if trial.kind else report["verdict"] not in ("identical", "rounding")
            named = bool(first and trial.is_named_by(first))
            by_ssim = case["output"].get("ssim", 0) < 0.97 if report["kind"] in ("image", "video") else None
            rows.append((alarm, named, by_cosine, by_ssim))
            mark = "ok" if (named if trial.kind else not alarm) else "WRONG"
            said = [first[key] for key in ("kind", "op", "module", "step", "evidence")] if first else case["notes"]
            seconds = time.monotonic() - started
            title = f"{trial.name}, {trial.model}, {trial.candidate}"
            print(f"{mark:<5} {title}: {report['verdict']} {said} ({seconds:.0f} s)", flush=True)
        if not rows:
            continue
        alarms, named, by_cosine, by_ssim = (
            [value for value in column if value is not None] for column in zip(*rows, strict=True)
        )
        usual = f"SSIM: {sum(by_ssim)} of {len(by_ssim)} pictures; cosine and max error: {sum(by_cosine)}"
        if group == "harmless":
            table.add(f"False alarms in {len(rows)} harmless runs", sum(alarms), at_most=0, notes=usual)
        else:
            table.add(f"{group}: share of {len(rows)} detected", sum(alarms) / len(rows), at_least=0.95, notes=usual)
            table.add(f"{group}: right kind and place first", sum(named) / len(rows), at_least=0.9)
    table.finish()


if __name__ == "__main__":
    main()
