"""Puts a report into words. The terminal gets one screen, conclusion first; the HTML page uses the same sentences."""

import shlex
from collections.abc import Mapping

from omni_parity.budget import MEASURES
from omni_parity.report.schema import ArrayComparison, CaseReport, Cause, OutputComparison, Report, RoundingSource

_MEANINGS = {
    "identical": "their results are equal to the bit",
    "rounding": "they differ by no more than harmless rounding",
    "differs": "they differ by more than rounding",
    "inconclusive": "no cause was found, and parity cannot show that they agree",
}
_OUTPUTS = {"chat": "replies", "image": "pictures", "video": "videos", "embedding": "vectors"}
_MAX_ENTRIES = 4  # of causes, of cases, of arrays and of setup differences
_LONGEST_LABEL = 40
_LARGE_SHARE = 0.1  # of the difference between two seeds
_PARTS = {
    "sampler": "in the sampler",
    "graphs": "in the graphs",
    "batch": "in a batch",
    "prefill": "in prefill",
    "cache": "in the prefix cache",
    "template": "in the chat template",
    "tokenizer": "in the tokenizer",
    "pooling": "in the pooling",
    "budget": "over the budget",
}


def as_text(report: Report) -> str:
    worst_case = report.cases[0]
    lines = [f"{report.verdict}: {headline(report)}"]
    if is_set(report):
        lines.append(counts(report))
        for name, mean, interval, worst, *own in measure_rows(report):
            beside = "".join(
                f"; on {report.summary.baseline.target}, {each}" for each in own if report.summary.baseline
            )
            lines.append(f"{name}: mean {mean} ({interval}), worst {worst}{beside}")
    lines += _first_few([_describe_cause(number, cause) for number, cause in enumerate(report.causes, 1)])
    if report.rounding:
        lines.append("rounding: " + "\n   ".join(describe_rounding(report.rounding)))
    lines += [f"note: {note}" for note in worst_case.notes]
    lines.append("")
    lines += _first_few([f"{case.verdict:<12} {describe_case(case)}" for case in report.cases])
    lines += [f"{name}: {sentence}" for name, sentence in measures(report).items()]
    lines += [
        f"fast paths of the {side}: {_describe_fast_paths(record)}" for side, record in fast_paths(report).items()
    ]
    lines += _first_few(
        [f"setup: {row.name}: {row.shown()[0]:.40} -> {row.shown()[1]:.40}" for row in worst_case.setup]
    )
    if any(case.checked for case in report.cases):
        lines.append(f"checked: {coverage(report)}")
    lines.append(f"not checked: {'; '.join(report.not_checked)}")
    return "\n".join(lines)


def _first_few(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_ENTRIES:
        return lines
    return [*lines[:_MAX_ENTRIES], f"  and {len(lines) - _MAX_ENTRIES} more, in --json and --html"]


def is_set(report: Report) -> bool:
    """Whether it has several cases, or a script's several calls."""
    return len(report.cases) > 1 or len(report.cases[0].calls or ()) > 1


def has_large_rounding(report: Report) -> bool:
    """Whether the sides differ only by rounding, which yet breaks the budget or is a good part of what a seed does."""
    if any(case.lossy or case.verdict == "inconclusive" for case in report.cases):
        return False
    if report.causes:
        return all(cause.part == "budget" for cause in report.causes)
    return any((share_of_two_seeds(case.output) or 0) >= _LARGE_SHARE for case in report.cases)


def headline(report: Report) -> str:
    meaning = _MEANINGS[report.verdict]
    if report.causes and all(cause.part == "budget" for cause in report.causes) and not report.cases[0].lossy:
        meaning = "they differ by more than the budget"
    elif report.verdict == "rounding" and report.cases[0].lossy:
        meaning = "they differ by no more than the budget of a declared lossy change"
    elif report.verdict == "rounding" and not report.summary.num_examined:
        meaning = "the server is within the budget; its ops cannot be seen"
    elif has_large_rounding(report):
        meaning = "they differ only by rounding, but that is large"
    return f"{report.candidate} against {report.reference}: {meaning}"


def counts(report: Report) -> str:
    """How many outputs are equal, and how many cases have each verdict."""
    summary = report.summary
    calls = report.cases[0].calls
    if calls:
        return f"{sum(not call.accuracy.get('error') for call in calls)} of {len(calls)} calls give equal outputs"
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in summary.verdicts.items())
    outputs = _OUTPUTS.get(report.kind, "outputs")
    beside = f" ({summary.baseline.num_equal} on {summary.baseline.target})" if summary.baseline else ""
    return f"{summary.num_equal} of {summary.num_cases} {outputs} are equal{beside}; the cases' verdicts are {verdicts}"


def coverage(report: Report) -> str:
    summary = report.summary
    checked = f"{summary.checked.ops} op calls and {summary.checked.module_outputs} module outputs"
    if summary.num_cases == 1:
        return checked
    return f"{checked}, in {summary.num_examined} of {summary.num_cases} cases"


def measure_columns(report: Report) -> list[str]:
    baseline = report.summary.baseline
    return ["Measure", "Mean", "95% interval", "Worst", *([f"On {baseline.target}"] if baseline else [])]


def measure_rows(report: Report) -> list[list[str]]:
    """A row under `measure_columns` for each measure."""
    summary = report.summary
    calls = report.cases[0].calls
    unit, count = ("call", len(calls)) if calls else ("case", summary.num_cases)
    rows = []
    for name, measure in summary.measures.items():
        title = MEASURES[name].title
        if measure.num_cases < count:
            title += f", in {measure.num_cases} {unit}s"
        interval = " to ".join(figure(name, end) for end in measure.interval or ()) or "none"
        worst = f"{figure(name, measure.worst)}, in {unit} {measure.worst_case}"
        rows.append([title, figure(name, measure.mean), interval, worst])
        if summary.baseline:
            own = summary.baseline.measures.get(name)
            rows[-1].append(f"mean {figure(name, own.mean)} and worst {figure(name, own.worst)}" if own else "unknown")
    return rows


def figure(measure: str, value: float) -> str:
    return f"{value:.7g}" if measure == "cosine" else f"{value:.4g}"


def describe_budget(report: Report) -> list[str]:
    """A clause for each limit of the budget."""
    held = report.summary.budget
    if held is None:
        return []
    return [f"{name} is {figure(name, held.accuracy[name])} against {limit:g}" for name, limit in held.budget.items()]


def describe_rounding(source: RoundingSource) -> list[str]:
    modules = ", ".join(source.modules)
    removed = max(1 - source.error_after / source.error_before, 0)
    effect = f"removes {removed:.0%} of the error, from {source.error_before:.1e} to {source.error_after:.1e}"
    if source.is_spread_evenly:
        return [
            "the error is spread evenly: no few modules cause most of it",
            f"at best, {modules} in float32 {effect}",
        ]
    lines = [f"most of it comes from {modules}", f"proof: running that in float32 {effect}"]
    lines.append(f"to keep it so, use: --float32-modules {shlex.quote(','.join(source.modules))}")
    if source.seconds_before and source.seconds_after:
        change = source.seconds_after / source.seconds_before - 1
        lines.append(
            f"a run then takes {source.seconds_after:.3g} s, not {source.seconds_before:.3g} s ({change:+.0%})"
        )
    return lines


def measures(report: Report) -> dict[str, str]:
    """How large the worst case's difference is, and what each side costs, as far as those are known."""
    sentences = {}
    share = share_of_two_seeds(report.cases[0].output)
    if share:
        percent = float(f"{share * 100:.2g}")
        sentences["size"] = f"the difference is {percent:g}% of that between two seeds"
    costs = {"reference": report.reference_cost, "candidate": report.candidate_cost}
    parts = [
        f"{cost.seconds:.3g} s and {cost.memory_bytes / 2**20:,.0f} MiB on the {side}"
        for side, cost in costs.items()
        if cost
    ]
    if parts:
        sentences["cost"] = f"a run takes {', '.join(parts)}"
    return sentences


def fast_paths(report: Report) -> dict[str, dict[str, str]]:
    """The record of fast paths of each side that has one."""
    records = {"reference": report.reference_fast_paths, "candidate": report.candidate_fast_paths}
    return {side: record for side, record in records.items() if record is not None}


def _describe_fast_paths(record: dict[str, str]) -> str:
    """A count of those that are on, and the reason for each that is off."""
    off = [f"{name} is {state:.100}" for name, state in record.items() if state != "on"]
    return "; ".join([f"{len(record) - len(off)} on", *off])


def share_of_two_seeds(output: OutputComparison) -> float | None:
    """The difference of two outputs, as a share of the difference that another seed makes."""
    if output.relative_error is None or not output.two_seeds_error:
        return None
    return output.relative_error / output.two_seeds_error


def _describe_cause(number: int, cause: Cause) -> str:
    title = f"{number}. {cause.kind}"
    place = describe_place(cause)
    if place:
        title += f": {place}"
    return "\n   ".join([title, cause.evidence, *follow_ups(cause)])


def describe_place(cause: Cause) -> str:
    """The op, the module and the step at which a cause first showed. It is empty if none is known."""
    parts = []
    if cause.op:
        parts.append(cause.op)
    if cause.module:
        parts.append(f"in {cause.module}")
    elif cause.part:
        parts.append(_PARTS[cause.part])
    if cause.step:
        parts.append(f"from step {cause.step}")
    if cause.modules and cause.calls and cause.calls > 1:
        modules = "module" if len(cause.modules) == 1 else "modules"
        parts.append(f"({cause.calls} calls in {len(cause.modules)} {modules})")
    return " ".join(parts)


def follow_ups(cause: Cause) -> list[str]:
    """The lines about a cause's proof, its workaround and its reproducer."""
    lines = []
    if cause.gap_closed is not None:
        effect = f"removes {cause.gap_closed:.1%} of the error, from {cause.gap_before:.1e} to {cause.gap_after:.1e}"
        if cause.op:
            lines.append(f"proof: computing {cause.op} on the host {effect}")
            lines.append(f"until it is fixed, use: --host-ops {cause.op}")
        elif cause.kind == "noise":
            lines.append(f"proof: using the recorded noise {effect}")
        elif cause.part:
            lines.append(f"proof: leaving that difference out {effect}")
        else:
            lines.append(f"proof: turning the compiler off {effect}")
    if cause.reproduces:
        lines.append(f"reproducer: {cause.reproducer} (fails in a fresh process)")
    elif cause.reproducer_error:
        lines.append(f"reproducer: {cause.reproducer} (could not run: {cause.reproducer_error})")
    elif cause.reproducer:
        lines.append(f"reproducer: {cause.reproducer} (runs, and is right in a fresh process)")
    return lines


def describe_case(case: CaseReport) -> str:
    """The case's id, its seed and the start of its text, and then how its outputs differ."""
    labels = [_quoted(case.id)] if case.id else []
    if case.seed is not None and case.request.get("temperature") != 0:  # a greedy reply has no use for its seed
        labels.append(f"seed {case.seed}")
    text = _text_of(case.request)
    if text and not isinstance(text, list):
        labels.append(_quoted(str(text)))
    if not labels:
        return _describe_outputs(case.output)
    return f"{', '.join(labels)}: {_describe_outputs(case.output)}"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}…")


def _text_of(request: Mapping[str, object]) -> object:
    messages = request.get("messages")
    if isinstance(messages, list) and messages and isinstance(messages[-1], dict):
        return messages[-1].get("content")
    return request.get("prompt") or request.get("input")


def _describe_outputs(output: OutputComparison) -> str:
    if output.arrays is not None:
        return _describe_arrays_and_texts(output.arrays, output.texts)
    if output.psnr:
        return f"PSNR {output.psnr:.1f} dB, SSIM {output.ssim:.4f}"
    if output.ssim is not None:
        return "equal pictures"
    if output.cosine is not None:
        return f"cosine {output.cosine:.6f}, largest difference {output.largest_difference:.1e}"
    if output.texts:
        return _describe_replies(output, output.texts)
    return "no output to compare"


def _describe_replies(output: OutputComparison, texts: list[str | None]) -> str:
    if texts[0] == texts[1]:
        description = "equal replies"
    elif output.first_other_token is None:
        description = "different replies"
    else:
        description = f"the replies first differ at token {output.first_other_token}"
        if output.near_tie:
            description += ", a near-tie"
        elif output.near_tie is not None:
            description += ", not a near-tie"
    if output.positions:
        most_moved = max(position.moved for position in output.positions)
        description += f"; at each position, at most {most_moved:.2%} of the probability goes to other tokens"
    return description


def _describe_arrays_and_texts(arrays: list[ArrayComparison], texts: list[str | None] | None) -> str:
    worst_first = sorted(arrays, key=lambda array: -array.relative_error)
    parts = [f"{array.name}: {describe_array(array)}" for array in worst_first[:_MAX_ENTRIES]]
    if len(arrays) > _MAX_ENTRIES:
        parts.append(f"{len(arrays) - _MAX_ENTRIES} more arrays")
    if texts:
        parts.append("equal texts" if texts[0] == texts[1] else "different texts")
    return "; ".join(parts) or "no output to compare"


def describe_array(array: ArrayComparison) -> str:
    reference_shape, candidate_shape = array.shapes
    if reference_shape is None:
        return "only the candidate has it"
    if candidate_shape is None:
        return "only the reference has it"
    if reference_shape != candidate_shape:
        return f"its shape is {candidate_shape}, not {reference_shape}"
    if not array.differing:
        return "equal"
    count = f"{array.differing} of {array.size} values differ"
    if array.largest_difference is None:
        return f"{count}, and some are not finite"
    return f"{count}, by at most {array.largest_difference:.3g} (relative error {array.relative_error:.1e})"


def picture_captions(report: Report, case: CaseReport) -> list[str]:
    """A caption for each of `OutputComparison.pictures`."""
    difference = "no difference"
    if case.output.largest_difference:
        difference = f"difference (white = {case.output.largest_difference} of 255)"
    return [*side_captions(report), difference]


def side_captions(report: Report) -> list[str]:
    return [f"reference: {report.reference}", f"candidate: {report.candidate}"]
