"""The summary of a set of cases, and the files that a CI system reads."""

import json
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

from omni_parity.capture.likely_tokens import keep_rows, summarise_logits
from omni_parity.capture.stored.recording import load, save
from omni_parity.capture.stored.trace import Trace
from omni_parity.compare.measures.accuracy import mean_divergence
from omni_parity.compare.measures.distributions import divergences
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
    expected_kl = []
    for trace in recording.cases:
        ids = torch.tensor([trace.prompt_ids + trace.token_ids()[:-1]])
        start = len(trace.prompt_ids) - 1
        expected, actual = (model(ids).logits[0, start:].float().log_softmax(-1) for model in (exact, rounded))
        expected_kl.append((expected.exp() * (expected - actual)).sum(-1).mean().item())
    summary, kl = report.summary, report.summary.measures["kl"]
    assert kl.mean == pytest.approx(sum(expected_kl) / 5, rel=0.7)  # two ways to round in bfloat16
    by_number = {case.number: case for case in report.cases}
    assert [by_number[number].request["prompt"] for number in range(1, 6)] == PROMPTS
    assert kl.interval[0] < kl.mean < kl.interval[1] < kl.worst == by_number[kl.worst_case].accuracy["kl"]
    assert summary.num_equal == sum(case.output.texts[0] == case.output.texts[1] for case in report.cases)
    assert summary.checked.ops == sum(case.checked.ops for case in report.cases if case.is_examined) > 0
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


def test_a_budget_holds_for_the_mean_and_fails_the_cases_beyond_it(report, recording, tmp_path):
    save(recording, tmp_path / "set.parity", BUDGET)
    by_case = {case.number: case.accuracy["kl"] for case in report.cases}
    mean = report.summary.measures["kl"].mean
    command = ["parity", "check", tmp_path / "set.parity", "--on", "cpu/bfloat16", "--budget"]
    assert omni_in_process(*command, f"kl={mean * 1.01}").returncode == 0

    files = ["--junit", tmp_path / "a.xml", "--markdown", tmp_path / "a.md", "--json", tmp_path / "a.json"]
    assert omni_in_process(*command, f"kl={mean * 0.99}", *files).returncode == 1
    suite = ElementTree.parse(tmp_path / "a.xml").getroot()
    failed = [test.get("name") for test in suite if test.find("failure") is not None]
    assert failed == [f"case {number}" for number in range(1, 6) if by_case[number] > mean * 0.99]
    assert suite.get("failures") == str(len(failed))
    assert (tmp_path / "a.md").read_text().startswith("## differs")
    assert not json.loads((tmp_path / "a.json").read_text())["summary"]["budget"]["is_within_budget"]


def test_coverage_is_summed_over_the_cases(report):
    [line] = [line for line in report.not_checked if line.startswith("single ops in")]
    assert line.startswith("single ops in 6 of 12 passes")
    assert "single modules and ops in 3 cases that were only screened" in report.not_checked


@pytest.mark.parametrize(("spread", "noise"), [(0.3, 0.05), (4, 0.05), (4, 1)])
def test_the_likely_tokens_give_nearly_the_figures_of_all_the_logits(spread, noise):
    generator = torch.Generator().manual_seed(0)
    whole, in_part = (Trace(), Trace()), (Trace(), Trace())
    rows = ([], [])
    for _ in range(32):
        logits = torch.randn(20_000, generator=generator) * spread
        ids = None
        for side, values in enumerate([logits, logits + torch.randn(20_000, generator=generator) * noise]):
            whole[side].steps.append(whole[side].keep(values, 0))
            rows[side].append(summarise_logits(values, ids))
            ids = rows[0][-1].ids
    for side in (0, 1):
        in_part[side].steps = whole[side].steps
        keep_rows(in_part[side], rows[side])
    expected, actual = (mean_divergence(divergences(*pair)) for pair in (whole, in_part))
    assert actual == {"kl": pytest.approx(expected["kl"], rel=0.08), "top_token": expected["top_token"]}


def test_a_folder_and_the_built_in_sets_make_named_cases_with_a_baseline(llama, tmp_path):
    folder = tmp_path / "prompts"
    (folder / "more").mkdir(parents=True)
    (folder / "10.txt").write_bytes("Two\r\nlines\r\n".encode("utf-16"))
    (folder / "2.md").write_bytes("\ufeffCafé\n".encode())
    (folder / "more/river").write_text("A river")
    for other in (".DS_Store", "picture.png"):
        (folder / other).write_bytes(b"\0\xff")
    recording = tmp_path / "set.parity"
    flags = ["--file", folder, "--prompt-set", "all", "--temperature", 0, "--max-tokens", 2]
    assert omni_in_process("parity", "record", llama, "--on", "cpu", *flags, "-o", recording).returncode == 0
    cases = {trace.id: trace for trace in load(recording).cases}
    texts = {name: trace.request["messages"][0]["content"] for name, trace in list(cases.items())[:3]}
    assert texts == {"2.md": "Café", "10.txt": "Two\nlines", "more/river": "A river"}
    assert {name.partition("/")[0] for name in cases} >= {"basic", "long", "scripts", "sizes"}
    assert len(cases["sizes/17 tokens"].prompt_ids) == 17

    files = ["--json", tmp_path / "a.json", "--junit", tmp_path / "a.xml", "--max-num-seqs", 8]
    done = omni_in_process("parity", "check", recording, "--on", "sim/bfloat16", "--sim-profile", "ascend", *files)
    assert done.returncode == 0, done.stdout
    summary = json.loads((tmp_path / "a.json").read_text())["summary"]
    assert summary["baseline"]["target"] == "cpu/bfloat16"
    assert summary["baseline"]["measures"]["kl"]["mean"] == pytest.approx(summary["measures"]["kl"]["mean"], rel=0.7)
    assert summary["candidate"]["setting.sim_profile"] == "ascend"
    assert summary["candidate"]["fingerprint"] == summary["reference"]["fingerprint"]
    assert ElementTree.parse(tmp_path / "a.xml").getroot()[0].get("name") == "case 1: 2.md"

    refused = omni_in_process("parity", "record", llama, "--on", "cpu", "--file", folder, "-o", folder / "2.md")
    assert (refused.returncode, (folder / "2.md").read_text()) == (2, "\ufeffCafé\n")


def test_a_lines_own_id_names_its_case_even_when_it_is_refused(llama, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": "fine", "prompt": "a"}\n{"id": "hot", "prompt": "b", "top_p": 7}\n')
    done = omni_in_process(
        "parity", "record", llama, "--on", "cpu", "--file", tmp_path / "a.jsonl", "-o", tmp_path / "r"
    )
    assert (done.returncode, "hot: top_p" in done.stderr) == (2, True)
