"""A report in the forms that CI systems show: JUnit's XML, and a summary in Markdown."""

import re
from xml.etree import ElementTree

from omni_parity.budget import Accuracy
from omni_parity.report import text
from omni_parity.report.schema import Cause, Report

_JUNIT_TAGS = {"differs": "failure", "inconclusive": "error"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&~#!@$:]")
_MOST_CASES = 10


def as_junit(report: Report) -> str:
    """One test for each case. It fails if the case differs, and has an error if it is inconclusive."""
    suite = ElementTree.Element("testsuite", name=f"{report.candidate} against {report.reference}")
    for case in sorted(report.cases, key=lambda case: case.number or 0):
        name = f"case {case.number}: {case.id}" if case.id else f"case {case.number}"
        test = ElementTree.SubElement(suite, "testcase", classname=report.model, name=name)
        if case.verdict in _JUNIT_TAGS:
            reasons = [*map(_in_one_line, case.causes), *case.notes]
            problem = ElementTree.SubElement(test, _JUNIT_TAGS[case.verdict], message=(reasons or [case.verdict])[0])
            problem.text = "\n".join(reasons)
        lines = [f"{case.verdict}: {text.describe_case(case)}", _figures(case.accuracy or {})]
        lines += [f"{call.module}, call {call.number}: {_figures(call.accuracy)}" for call in case.calls or ()]
        ElementTree.SubElement(test, "system-out").text = "\n".join(filter(None, lines))
    suite.set("tests", str(len(report.cases)))
    for tag in _JUNIT_TAGS.values():
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    return _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(suite, "unicode")) + "\n"


def as_markdown(report: Report) -> str:
    """The verdict, the measures, the causes and the worst cases, as for a pull request."""
    blocks = [
        f"## {report.verdict}: {_plain(report.model)}",
        f"{_plain(text.headline(report))}. {text.counts(report)}.",
    ]
    if rows := text.measure_rows(report):
        blocks.append(_table(text.measure_columns(report), rows))
    if clauses := text.describe_budget(report):
        blocks.append(f"The budget: {_plain('; '.join(clauses))}.")
    if causes := [_plain(_in_one_line(cause)) for cause in report.causes]:
        blocks.append("\n".join(f"{number}. {cause}" for number, cause in enumerate(causes, start=1)))
    if report.rounding:
        blocks.append(f"Rounding: {_plain('; '.join(text.describe_rounding(report.rounding)))}.")
    worst = [[str(case.number), case.verdict, text.describe_case(case)] for case in report.cases[:_MOST_CASES]]
    blocks.append(_table(["Case", "Verdict", "Worst first"], worst))
    summary = report.summary
    names = dict.fromkeys([*summary.reference, *summary.candidate])
    sides = [[name, *(str(side.get(name, "")) for side in (summary.reference, summary.candidate))] for name in names]
    blocks.append(f"<details><summary>What was compared, on {summary.date}</summary>")
    blocks += [_table(["", "Reference", "Candidate"], sides), "</details>"]
    blocks.append(f"Checked: {text.coverage(report)}. Not checked: {_plain('; '.join(report.not_checked))}.")
    return "\n\n".join(blocks) + "\n"


def _figures(accuracy: Accuracy) -> str:
    return ", ".join(f"{name} {text.figure(name, value)}" for name, value in accuracy.items())


def _in_one_line(cause: Cause) -> str:
    return f"{cause.kind} {text.describe_place(cause)}: {cause.evidence}"


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [
        [_plain(title) for title in columns],
        ["---"] * len(columns),
        *([_plain(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _plain(words: str) -> str:
    """A prompt or a name as text, which makes no link, picture or mention."""
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", " ".join(words.split()))
