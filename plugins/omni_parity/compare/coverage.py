"""Tells the report how much of a run was checked, and what was not."""

from omni_parity.capture.options import Inspection
from omni_parity.capture.stored.trace import Trace
from omni_parity.compare.deviations import ModuleComparison
from omni_parity.report.schema import CaseReport, Checked, ModuleMap


def add_coverage(report: CaseReport, reference: Trace, modules: ModuleComparison, inspection: Inspection) -> None:
    """Add to a report what the inspection of a forced run covered, and what it left out."""
    report.map = _module_map(modules, inspection)
    report.checked = Checked(ops=inspection.auditor.num_checked, module_outputs=modules.num_outputs_compared)
    report.not_checked.append("the reference's own ops")
    _add_counted_omissions(report, reference, modules, inspection)
    report.not_checked += _other_omissions(modules, inspection)


def _module_map(modules: ModuleComparison, inspection: Inspection) -> ModuleMap:
    """The worst error over its limit for each module and step, whether of the module's output or of an op inside."""
    ratios = list(modules.error_ratios.items())
    for finding in inspection.auditor.findings.values():
        ratios += finding.error_ratios.items()
    table: ModuleMap = {}
    for place, ratio in ratios:
        row = table.setdefault(place.module or "(between modules)", {})
        row[place.step] = max(row.get(place.step, 0), float(f"{ratio:.2g}"))
    return table


def _add_counted_omissions(
    report: CaseReport, reference: Trace, modules: ModuleComparison, inspection: Inspection
) -> None:
    num_passes = len(reference.passes)
    num_unsampled = max(num_passes - len(inspection.sampled_passes), 0)
    report.add_omission(
        "single ops in {} of {} passes, where only module outputs were compared", num_unsampled, num_passes
    )
    report.add_omission(
        "the modules of {} passes, which were not recorded whole or had other shapes", modules.num_passes_left_out
    )
    report.add_omission("most elements of {} large op calls, which were sampled", inspection.auditor.num_sampled)
    num_dropped = sum(reference.tensor(draw.noise) is None for draw in reference.draws)
    report.add_omission("{} draws were compared but not replayed, as the recording had no room for them", num_dropped)


def _other_omissions(modules: ModuleComparison, inspection: Inspection) -> list[str]:
    lines = []
    if modules.unmatched_modules:
        example = min(modules.unmatched_modules)
        lines.append(f"{len(modules.unmatched_modules)} recorded modules that did not run here, such as {example}")
    if inspection.auditor.uncorrected_ops:
        lines.append(f"further causes in modules, as {min(inspection.auditor.uncorrected_ops)} could not be corrected")
    if inspection.compiled_passes and inspection.auditor.findings:
        lines.append("compiled code, which is judged only once the other causes are gone")
    if inspection.auditor.skipped_ops:
        lines.append(f"ops that the host could not repeat: {', '.join(sorted(inspection.auditor.skipped_ops))}")
    if not inspection.auditor.num_checked:
        lines.append("single ops, as no torch op was seen")
    return lines


def not_shown(reference: Trace) -> list[str]:
    """What could not be checked because the runner does not show it to probes, or its kind gives no array for it."""
    lines = []
    if reference.likely and not reference.passes:
        lines.append("module outputs of replies that stood out, as the recording has only their likely tokens")
    elif not reference.passes:
        lines.append("weights and module outputs, as the runner shows probes no module that it calls")
    if not reference.steps:
        lines.append("single steps, as the runner shows probes none")
    shows_all_else = (reference.passes or reference.likely) and reference.steps
    if not shows_all_else and not reference.draws and "seed" in reference.request:
        lines.append("the noise, as the runner shows probes no draw")
    if not reference.has_output:
        lines.append("the output, which has neither arrays nor a text")
    if reference.other_data:
        lines.append(f"values of the output that the kind gives no array for: {', '.join(reference.other_data)}")
    return lines
