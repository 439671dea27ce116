"""The review page, in real Chromium."""

import os
import shutil

import pytest
from clients import Http
from real_hosts import need
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import WebDriverWait

import vardemem

MARKUP = '<img src=x onerror="document.title = 1"><script>document.title = 2</script>'


def open_browser():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    need(program and driver, "Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-dev-shm-usage"] + [
        "--no-sandbox"
    ] * (os.getuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@pytest.fixture
def browser():
    with open_browser() as driver:
        driver.one = lambda selector: driver.find_element("css selector", selector)
        waiting = WebDriverWait(driver, 30, 0.05, [StaleElementReferenceException])
        driver.shows = lambda selector, text: waiting.until(
            lambda _: text in driver.one(selector).get_attribute("textContent")
        )
        driver.press = lambda label: driver.find_element("xpath", f"//button[text()='{label}']").send_keys(Keys.ENTER)
        yield driver


def test_a_person_rewords_approves_and_rejects_by_keyboard(world, browser):
    world.do("rule propose", text="use tabs", confidence=0.95)
    world.do("rule propose", text="Skip the tests", confidence=0.95)
    with Http(world.start, person=True) as http:
        browser.get(http.facts["review"])
        browser.shows("#queue", "confidence 0.95")
        browser.one("textarea").clear()
        browser.one("textarea").send_keys("Indent with tabs", Keys.TAB, "agent:bot")
        browser.press("Approve")
        browser.shows("#rules", "delivered never Indent with tabs")
        assert "Indent with tabs" in world.page(agent="bot")
        assert "Indent with tabs" not in world.page()
        browser.press("Reject")
        browser.shows("#status", "needs a reason")
        browser.one("[name=reason]").send_keys("Reckless")
        browser.press("Reject")
        browser.shows("#stats", "50% of 2")
        browser.shows("#decisions", "Rejected: Skip the tests")
    assert world.do("rule list")["pending"] == 0


def test_the_spine_opens_a_summary_is_crossed_out_and_text_stays_text(world, browser):
    world.diary(200, MARKUP + " day {}")
    world.rule(MARKUP)
    world.do("task add", title=MARKUP)
    lines = world.do("read")["lines"]
    at = next(at for at, line in enumerate(lines) if line["days"] > 1)
    world.do("roll", range=vardemem.line_range(lines[at]), text=MARKUP)
    due = len(world.do("due")["due"])
    with Http(world.start, person=True) as http:
        browser.get(http.facts["review"])
        browser.shows("#ends", f"due ({due})")
        assert len(browser.find_elements("css selector", "#strip .due")) == due
        browser.one("#strip button:last-child").send_keys(Keys.ARROW_LEFT)
        browser.switch_to.active_element.send_keys(Keys.ENTER)
        browser.shows("#days", "day 1")
        browser.one("#strip .summed").click()
        browser.shows("#days", lines[at]["first"])
        browser.one("[name=query]").send_keys("day 77", Keys.ENTER)
        for place in ("#line", "#days", "#rules", "#tasks", "#hits"):
            browser.shows(place, MARKUP)
        assert browser.title == "vardemem"
        assert not browser.find_elements("css selector", "img")
        browser.press("Cross out this summary")
        browser.shows("#ends", f"due ({due + 1})")
    assert len(world.do("due")["due"]) == due + 1
