"""Plants faults and harmless changes, and counts what parity and two usual tests make of them.

One usual test wants the final picture's SSIM to reach 0.97. The other wants every module's output to have a cosine
over 0.99 and no error over 1e-3.
"""

import argparse
import importlib
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from harness import Report
from parity_trials import REAL, REQUESTS, TINY, TINY_TEXT

from omni_diffusers.tiny import save_tiny
from omni_parity.ops.op_call import tensors_in
from omni_parity.target import Target
from omni_transformers.tiny import save_language_model

GROUPS = ("faults", "held_out", "outside_ops", "deployed", "deployed_again", "harmless")
_scratch = tempfile.TemporaryDirectory()
_last_reference = {}  # it holds one entry, as a reference's module outputs are large


def trials_of(group):
    return importlib.import_module(f"parity_trials.{group}").TRIALS


def reference_key(trial):
    return trial.model, trial.reference, str(trial.request), trial.shared.__name__


def in_order_of_reference(trials):
    """The trials in an order in which each reference is recorded only once."""
    return sorted(trials, key=reference_key)


@cache
def folder(model):
    if model in TINY_TEXT:
        model_type, changes = TINY_TEXT[model]
        return str(save_language_model(model_type, Path(_scratch.name, model), **changes))
    return REAL.get(model) or str(save_tiny(TINY[model], Path(_scratch.name, model)))


def open_target(model, target, **settings):
    platform, dtype = target.split("/")
    return Target(model, platform=platform, dtype=dtype, **settings)


def module_outputs(target, request):
    """Every module's output in a plain run, as the tools that dump them have it."""
    outputs = []

    def keep(module, args, output):
        for tensor in tensors_in(output)[:1]:
            outputs.append(tensor.cpu().float().flatten())

    roots = target.watcher.modules.values()
    hooks = [module.register_forward_hook(keep) for root in roots for module in root.modules()]
    target.omni.generate([request], on_error="return")
    for hook in hooks:
        hook.remove()
    return outputs


def passes_module_test(reference_outputs, candidate_outputs):
    if len(reference_outputs) != len(candidate_outputs):
        return False
    for first, second in zip(reference_outputs, candidate_outputs, strict=True):
        if first.shape != second.shape or not (first - second).abs().max() < 1e-3:
            return False
        if not (first.equal(second) or torch.cosine_similarity(first, second, 0) > 0.99):
            return False
    return True


def run(trial, with_module_test=False):
    """Parity's report and, if asked for, whether the usual test of each module's output raises an alarm."""
    request = REQUESTS[trial.model] | trial.request
    shared = {"max_num_seqs": 4, **trial.shared(folder(trial.model))}
    key = (reference_key(trial), with_module_test)
    if key not in _last_reference:
        _last_reference.clear()
        with open_target(folder(trial.model), trial.reference, **shared) as reference:
            recording = reference.record([(request, {})], 2e8)
            outputs = module_outputs(reference, request) if with_module_test else None
        _last_reference[key] = recording, outputs
    recording, outputs = _last_reference[key]

    with (
        trial.plant(folder(trial.model)) as (model, settings),
        open_target(model, trial.candidate, **shared, **settings) as candidate,
    ):
        report = candidate.check(recording)
        if not with_module_test:
            return report, None
        return report, not passes_module_test(outputs, module_outputs(candidate, request))


@dataclass
class Tally:
    """The counts for one group of trials."""

    alarms: int = 0
    acquittals: int = 0
    named_first: int = 0
    module_test_alarms: int = 0
    pictures: int = 0
    ssim_alarms: int = 0


def run_and_count(trial, tally):
    started = time.monotonic()
    report, fails_module_test = run(trial, with_module_test=True)
    [case] = report.cases
    is_named = bool(report.causes) and trial.is_named_by(report.causes[0])
    if trial.kind:
        is_alarm = report.verdict == "differs"
        is_right = is_named
    else:
        is_alarm = report.verdict not in ("identical", "rounding")
        is_right = not is_alarm

    tally.alarms += int(is_alarm)
    tally.acquittals += int(report.verdict in ("identical", "rounding"))
    tally.named_first += int(is_named)
    tally.module_test_alarms += int(fails_module_test)
    if report.kind in ("image", "video"):
        tally.pictures += 1
        if (case.output.ssim or 0) < 0.97:
            tally.ssim_alarms += 1

    details = case.notes
    if report.causes:
        first = report.causes[0]
        details = [first.kind, first.part, first.op, first.module, first.step, first.evidence]
    mark = "ok" if is_right else "WRONG"
    title = f"{trial.name}, {trial.model}, {trial.candidate}"
    print(f"{mark:<5} {title}: {report.verdict} {details} ({time.monotonic() - started:.0f} s)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", default=GROUPS, choices=GROUPS)
    parser.add_argument("--only", default="", help="Trials whose name or model has this text.")
    options = parser.parse_args()
    table = Report()
    for group in options.groups:
        trials = [trial for trial in trials_of(group) if options.only in f"{trial.name} {trial.model}"]
        if not trials:
            continue
        tally = Tally()
        for trial in in_order_of_reference(trials):
            run_and_count(trial, tally)

        count = len(trials)
        usual = f"SSIM: {tally.ssim_alarms} of {tally.pictures} pictures; "
        usual += f"cosine and max error: {tally.module_test_alarms}"
        if group == "harmless":
            table.add(f"False alarms in {count} harmless runs", tally.alarms, at_most=0, notes=usual)
        else:
            table.add(f"{group}: faults called identical or rounding", tally.acquittals, at_most=0)
            table.add(f"{group}: share of {count} detected", tally.alarms / count, at_least=0.95, notes=usual)
            table.add(f"{group}: right kind and place first", tally.named_first / count, at_least=0.9)
    table.finish()


if __name__ == "__main__":
    main()
