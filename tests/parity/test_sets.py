"""The summary of a set of cases, and the files that a CI system reads."""

import json
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

from omni_parity.capture.stored.recording import save
from omni_parity.report.ci import as_junit, as_markdown
from omni_parity.report.html import as_html
from omni_parity.report.text import as_text
from parity.comparing import BUDGET, check, record
from support.helpers import omni_in_process
from support.texts import Stock

pytestmark = pytest.mark.xdist_group("parity/sets")
PROMPTS = ["A river", "| <img src=a> ![b](c) \x01", "The sea", "Hi", "Count to ten"]


@pytest.fixture(scope="module")
def recording(llama):
    return record(llama, *({"prompt": prompt, "max_tokens": 6, "temperature": 0} for prompt in PROMPTS))


@pytest.fixture(scope="module")
def report(recording):
    return check(recording, dtype="bfloat16")


def test_the_counts_and_measures_are_those_of_the_two_stock_models(report, recording, llama):
    exact, rounded = Stock(llama).model, Stock(llama).model.bfloat16()
    divergences = []
    for trace in recording.cases:
        ids = torch.tensor([trace.prompt_ids + trace.token_ids()[:-1]])
        start = len(trace.prompt_ids) - 1
        expected, actual = (model(ids).logits[0, start:].float().log_softmax(-1) for model in (exact, rounded))
        divergences.append((expected.exp() * (expected - actual)).sum(-1).mean().item())
    summary, kl = report.summary, report.summary.measures["kl"]
    assert kl.mean == pytest.approx(sum(divergences) / 5, rel=0.7)  # two ways to round in bfloat16
    by_number = {case.number: case for case in report.cases}
    assert [by_number[number].request["prompt"] for number in range(1, 6)] == PROMPTS
    assert kl.interval[0] < kl.mean < kl.interval[1] < kl.worst == by_number[kl.worst_case].accuracy["kl"]
    assert summary.num_equal == sum(case.output.texts[0] == case.output.texts[1] for case in report.cases)
    assert summary.checked.ops == sum(case.checked.ops for case in report.cases)
    assert (summary.reference["setting.dtype"], summary.candidate["setting.dtype"]) == ("float32", "bfloat16")
    for shown in (as_text(report), as_html(report), as_markdown(report)):
        assert f"{summary.num_equal} of 5 replies are equal" in shown
        assert f"{kl.mean:.4g}" in shown


def test_equal_sides_have_perfect_measures(recording):
    summary = check(recording).summary
    assert (summary.num_equal, summary.verdicts) == (5, {"identical": 5})
    assert (summary.measures["kl"].worst, summary.measures["top_token"].mean) == (0, 1)


def test_a_prompt_stays_text_in_both_files(report):
    page = MarkdownIt().enable("table").render(as_markdown(report))
    assert "| &lt;img src=a&gt; ![b](c)" in page
    assert "<img" not in page
    suite = ElementTree.fromstring(as_junit(report))
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("5", "0", "0")
    assert "<img src=a>" in suite[1].find("system-out").text


def test_the_command_fails_the_cases_that_break_a_budget(report, recording, tmp_path):
    save(recording, tmp_path / "set.parity", BUDGET)
    divergences = {case.number: case.accuracy["kl"] for case in report.cases}
    limit = sum(sorted(divergences.values())[2:4]) / 2
    files = ["--junit", tmp_path / "a.xml", "--markdown", tmp_path / "a.md", "--json", tmp_path / "a.json"]
    done = omni_in_process(
        "parity", "check", tmp_path / "set.parity", "--on", "cpu/bfloat16", "--budget", f"kl={limit}", *files
    )
    assert done.returncode == 1
    suite = ElementTree.parse(tmp_path / "a.xml").getroot()
    failed = [test.get("name") for test in suite if test.find("failure") is not None]
    assert failed == [f"case {number}" for number in range(1, 6) if divergences[number] > limit]
    assert suite.get("failures") == "2"
    assert (tmp_path / "a.md").read_text().startswith("## differs")
    assert json.loads((tmp_path / "a.json").read_text())["summary"]["verdicts"] == {"rounding": 3, "differs": 2}
