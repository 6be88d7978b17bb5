"""A report in the forms that CI systems show: JUnit's XML, and a summary in Markdown."""

import re
from xml.etree import ElementTree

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
        test = ElementTree.SubElement(suite, "testcase", classname=report.model, name=f"case {case.number}")
        if case.verdict in _JUNIT_TAGS:
            reasons = [*map(_in_one_line, case.causes), *case.notes]
            problem = ElementTree.SubElement(test, _JUNIT_TAGS[case.verdict], message=(reasons or [case.verdict])[0])
            problem.text = "\n".join(reasons)
        ElementTree.SubElement(test, "system-out").text = f"{case.verdict}: {text.describe_case(case)}"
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
        blocks.append(_table(text.MEASURE_COLUMNS, rows))
    if causes := [_plain(_in_one_line(cause)) for cause in report.causes]:
        blocks.append("\n".join(f"{number}. {cause}" for number, cause in enumerate(causes, start=1)))
    worst = [[str(case.number), case.verdict, text.describe_case(case)] for case in report.cases[:_MOST_CASES]]
    blocks.append(_table(["Case", "Verdict", "Worst first"], worst))
    return "\n\n".join(blocks) + "\n"


def _in_one_line(cause: Cause) -> str:
    return f"{cause.kind} {text.describe_place(cause)}: {cause.evidence}"


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _plain(words: str) -> str:
    """A prompt or a name as text, which makes no link, picture or mention."""
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", " ".join(words.split()))
