"""The HTML report, in headless Chromium."""

import os
import shlex
import shutil

import pytest
from helpers import ROOT, measured
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import orchestrator
from benchmarks.harness.rows import many_trials
from orchestrator.core.study import Study
from orchestrator.report.formats import as_html

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)
PANELS = ["throughput", "phases", "roofline", "scaling", "memory", "steps"]


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture
def visit(browser, tmp_path):
    def visit(results, width=1280):
        (path := tmp_path / "report.html").write_text(as_html(results), encoding="utf-8")
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get(path.as_uri())
        WebDriverWait(browser, 60).until(lambda _: ask(browser, "document.body.dataset.ready"))
        assert [line for line in browser.get_log("browser") if line["level"] == "SEVERE"] == []
        assert ask(browser, "performance.getEntriesByType('resource').length") == 0
        assert ask(browser, "document.documentElement.scrollWidth") <= width
        cut = ".scroll:has(table), .bar-label, .command"
        assert each(browser, cut, "scrollWidth") == each(browser, cut, "clientWidth")

    return visit


def ask(browser, expression):
    return browser.execute_script(f"return {expression}")


def each(browser, selector, of="textContent"):
    return ask(browser, f"[...document.querySelectorAll('{selector}')].map(one => one.{of})")


@pytest.mark.parametrize("width", [1280, 380])
@pytest.mark.parametrize("count", [4, 1000])
def test_every_panel_is_drawn(browser, visit, count, width):
    results = orchestrator.load(ROOT / "tests/stored/format-1")
    if count > len(results):
        results = many_trials(results, count)
    visit(results, width)
    assert each(browser, "h1")[0].startswith("For mlp (4.81 k parameters) on one 2-core AMD EPYC")
    assert "build_step" in each(browser, "#apply .command")[0]
    drawn = each(browser, "section:has(.main-svg .trace, .track)", "id")
    assert [name for name in drawn if name != "effects"] == PANELS
    assert len(each(browser, "#trials tbody tr")) == len(results)
    assert len(each(browser, "#modules, #failures, #environment")) == 3


def test_the_table_sorts_and_filters_and_empty_panels_are_left_out(browser, visit):
    sizes = {2: 0.001, 10: 0.5, 1: 0.02}
    visit(orchestrator.Results(measured(str(n), time, batch_size=n) for n, time in sizes.items()))
    assert each(browser, "section:has(.chart, .track)", "id") == ["throughput"]

    def shown():
        return each(browser, "#trials tbody tr:not([hidden]) td.setting")

    for title, expected in (("batch_size", "1 2 10"), ("step", "2 1 10"), ("step", "10 1 2")):
        browser.find_element(By.XPATH, f"//th[text()='{title}']").click()
        assert shown() == expected.split()
    browser.find_element(By.ID, "filter").send_keys("OK batch_size=1")
    assert shown() == ["1"]


def test_users_text_stays_text(browser, visit):
    text = "</script><img src=x onerror=\"document.title='run'\"><b>{{ 1 + 1 }}&amp;"
    trials = [measured(f"{n}", 1.0, name=f"{text}{n // 2}", world_size=1 + n % 2) for n in range(4)]
    failed = orchestrator.Trial("x", "error", text)
    visit(orchestrator.Results([*trials, failed], study=Study([text])))
    assert browser.title == "orchestrator report"
    assert each(browser, "img, b, .main-svg tspan[style*=bold]") == []
    assert f"name=…&amp;0 stands for {text}0" in each(browser, "#table .caption")
    assert text in each(browser, "#failures li")[0]
    assert shlex.split(each(browser, "#environment .command")[0]) == ["orchestrator", text]
    assert "name=</script><img" in each(browser, "#scaling .legendtext")[0]


def test_a_folder_with_no_trials_has_a_page(browser, visit):
    visit(orchestrator.Results([]))
    assert each(browser, "h1") == ["No trial has finished."]
