"""The report, in a real browser."""

import shutil

import pytest

from omni_parity.report.html import as_html
from omni_parity.sweep import report as sweep_report
from parity.comparing import check, record, sweep_here

ATTACK = "a<img src=x onerror=\"document.title='run'\"></pre><b id=x>"


@pytest.fixture(scope="module")
def page():
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("no Chromium is installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=browser, args=quiet) as chromium:
        yield chromium.new_page(viewport={"width": 1000, "height": 800})


def show(page, model, requests, path):
    report = check(record(model, *requests), platform="sim", sim_faults="tf32")
    report.candidate_model = ATTACK
    path.write_text(as_html(report), encoding="utf-8")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
    assert page.locator("#x").count() == 0
    assert page.title() == f"differs: {ATTACK}"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_picture_report(page, tiny, tmp_path):
    requests = [{"prompt": ATTACK, "seed": seed, "num_inference_steps": 2} for seed in (0, 1)]
    show(page, tiny["sd"], requests, tmp_path / "r.html")
    assert "precision linear in text_encoder" in page.locator(".cause").inner_text()
    assert page.locator("details[open] img").evaluate_all("all => all.map(one => one.naturalWidth)") == [16] * 3
    assert page.locator("details[open] circle").count() == 4
    assert page.locator("details[open] td.far").count() > 0
    assert page.locator("details[open] td", has_text=ATTACK).count() == 1
    second = page.locator("details:not(.sound)").nth(1)
    assert not second.locator("svg").is_visible()
    second.locator("summary").first.click()
    assert second.locator("svg").is_visible()


def test_a_chat_report(page, llama, tmp_path):
    show(page, llama, [{"prompt": ATTACK, "seed": 0, "max_tokens": 3}], tmp_path / "r.html")
    assert page.locator("pre").count() == 2
    assert page.get_by_text("Under the recorded tokens").is_visible()


def test_a_hundred_cases_can_be_sorted_and_opened(page, llama, tmp_path):
    recording = record(llama, *({"prompt": f"Case {n}", "temperature": 0, "max_tokens": 3} for n in range(100)))
    report = check(recording, dtype="bfloat16")
    (tmp_path / "r.html").write_text(as_html(report), encoding="utf-8")
    page.goto((tmp_path / "r.html").as_uri())
    assert page.locator("#counts").inner_text().startswith(f"{report.summary.num_equal} of 100 replies are equal")
    assert page.locator("#measures").bounding_box()["y"] < 200

    def shown(column):
        cells = "all => all.map(one => [one.getBoundingClientRect().y, Number(one.textContent)])"
        return [value for _, value in sorted(page.locator(f".case {column}").evaluate_all(cells))]

    page.locator("[for=by-number]").click()
    assert shown(".number") == list(range(1, 101))
    page.locator("[for=by-kl]").click()
    assert shown(".kl") == sorted(shown(".kl"), reverse=True)
    assert shown(".number")[0] == report.summary.measures["kl"].worst_case

    case = page.locator(".case", has_text="'Case 41'")
    assert not case.locator(".token").first.is_visible()
    case.locator("summary").click()
    texts = [recording.token_texts[token].replace("\n", "⏎") for token in recording.cases[41].token_ids()]
    assert case.locator(".token").all_text_contents() == texts
    assert case.locator(".token").first.is_visible()


def test_a_sweeps_page(page, tiny, tmp_path):
    candidates = ["cpu,quantization=int8", "cpu,step_cache=first_block"]
    sweep = sweep_here(tiny["sd"], candidates, {"num_inference_steps": 2}, {"psnr": 10}, text=ATTACK)
    sweep.model = ATTACK
    path = tmp_path / "sweep.html"
    path.write_text(sweep_report.as_html(sweep), encoding="utf-8")
    page.goto(path.as_uri())
    assert (page.title(), page.locator("#x").count()) == (f"Sweep: {ATTACK}", 0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("tr.chosen").count() == 1
    reference, candidate = (page.locator("circle").nth(index).bounding_box()["x"] for index in (0, 1))
    assert reference < candidate
    assert page.locator("img").evaluate_all("all => all.map(one => one.naturalWidth)") == [16] * 3
    assert page.get_by_text("could not run").is_visible()
