"""The review page in real Chromium, by mouse and by keyboard, on a desktop and on a phone."""

import os
import shutil

import pytest
from clients import Http
from real_hosts import need
from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import WebDriverWait
from support import days_ago

import vardemem

MARKUP = '<img src=x onerror="document.title = 1"><script>document.title = 2</script>'


def open_browser():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    need(program and driver, "Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("--headless", "--disable-gpu", "--disable-background-networking", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    if os.getuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        yield driver


class Person:
    def __init__(self, browser, http, by_mouse):
        self.browser, self.http, self.by_mouse = browser, http, by_mouse

    def wait(self, condition):
        passing = [StaleElementReferenceException, NoSuchElementException]
        return WebDriverWait(self.browser, 20, 0.03, passing).until(lambda _: condition())

    def open(self):
        self.browser.get(self.http.facts["review"])
        self.wait(lambda: all(self.text(panel) for panel in ("#rules", "#tasks", "#stats", "#decisions", "#ends")))

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def text(self, selector):
        return self.one(selector).get_attribute("textContent")

    def sees(self, selector, *texts):
        self.wait(lambda: all(text in self.text(selector) for text in texts))

    def control(self, selector, label):
        return next((one for one in self.all(f"{selector} button:enabled") if one.text.startswith(label)), None)

    def use(self, element):
        element.click() if self.by_mouse else element.send_keys(Keys.ENTER)

    def press(self, selector, label):
        self.wait(lambda: (control := self.control(selector, label)) and not self.use(control))

    def type(self, selector, text):
        self.wait(lambda: self.one(selector)).clear()
        self.one(selector).send_keys(text)

    def submit(self, selector, text, label):
        """By its button, or with Enter."""
        self.type(selector, text)
        if self.by_mouse:
            self.press(selector.rpartition(" ")[0], label)
        else:
            self.one(selector).send_keys(*([Keys.CONTROL] if "name=text" in selector else []), Keys.ENTER)

    def focus_is_in(self, selector):
        return self.wait(lambda: self.browser.execute_script(f"return !!document.activeElement.closest({selector!r})"))


@pytest.fixture(params=["1280 mouse", "1280 keyboard", "390 mouse", "390 keyboard"])
def person(request, world, browser):
    width, means = request.param.split()
    screen = {"width": int(width), "height": 844, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    with Http(world.start, person=True) as http:
        yield Person(browser, http, means == "mouse")
        assert browser.execute_script(
            "const page = document.documentElement; return page.scrollWidth <= page.clientWidth"
        )
        browser.get("about:blank")


def rules(world):
    return [rule["body"] for rule in world.do("rule list")["rules"]]


def test_a_double_press_approves_one_candidate_and_can_be_undone(world, person):
    for text in ("Use tabs", "Skip the tests", "Push to main"):
        world.do("rule propose", text=text)
    person.open()
    approve = person.control("#queue", "Approve")
    if person.by_mouse:
        ActionChains(person.browser).double_click(approve).pause(0.3).click().pause(0.6).click().perform()
    else:
        ActionChains(person.browser).send_keys_to_element(person.one("[name=scope]"), Keys.ENTER).pause(0.3).send_keys(
            Keys.ENTER * 2
        ).perform()
    person.sees("#verdicts", "Approved: Use tabs")
    assert rules(world) == ["Use tabs"]
    assert person.by_mouse or person.focus_is_in(".candidate:first-child")
    person.press("#queue", "Undo")
    person.sees("#rules", "None yet")
    assert (rules(world), world.do("rule list")["pending"]) == ([], 3)


def test_a_candidate_is_shown_whole_and_its_edits_outlast_other_actions(world, person):
    world.diary(200)
    world.do("roll", text="Summed up", **world.do("due")["due"][0])
    world.do("rule propose", text="Use tabs")
    long = "\n".join(f"Line {number} of a rule that is long enough to wrap on a phone" for number in range(5))
    world.do("rule propose", text=long, tags="database,migrations,payments,reports", scope="workflow:" + "nightly-" * 6)
    person.open()
    fits = "return [...document.querySelectorAll('textarea')].every(box => box.scrollHeight <= box.clientHeight + 1)"
    person.wait(lambda: person.browser.execute_script(fits))
    second = ".candidate:nth-child(2)"
    person.type(f"{second} [name=text]", "Log in with password=Xk3qZT9pLm2vB8")
    person.one(f"{second} [name=grade]").send_keys("m")
    person.press(".candidate:first-child", "Approve")
    person.sees("#rules", "Use tabs")
    person.wait(lambda: not person.use(person.one("#strip .summed")))
    person.press("#line", "Cross out")
    person.sees("#status.good", "Crossed out")
    person.press(second, "Approve")
    person.sees("#status.good", "Approved.", "Masked 1 secret")
    person.sees("#rules", "Log in with password=[masked password]", "mandatory", "#payments")
    person.sees("#verdicts", "First wording: Line 0")


def test_a_summary_that_has_changed_unseen_is_not_crossed_out(world, person):
    world.diary(200)
    due = world.do("due")["due"][0]
    world.do("roll", text="The old summary", **due)
    person.open()
    person.use(person.one("#strip .summed"))
    person.sees("#line", "The old summary")
    world.do("roll", text="The new summary", **due)
    person.press("#line", "Cross out")
    person.sees("#status.bad", "has changed since you saw it")
    person.sees("#line", "The new summary")
    assert "The new summary" in world.page()


def test_what_is_out_of_date_is_marked_as_on_the_command_line_and_a_task_has_its_history(world, person):
    world.add("The port is 81", supersedes=world.add("The port is 80", type="fact"))
    world.do("task add", title="Rotate the keys")
    world.do("task start", id="1")
    world.do("task block", id="1", reasoning="Waiting for legal", actor="sam")
    person.open()
    person.sees("#days", "superseded")
    assert person.text("#days .struck") == "The port is 80"
    person.submit("#search input", "rotate keys in-progress", "Search")
    person.sees("#hits", "TASK-001, now blocked")
    person.press("#tasks", "TASK-001")
    person.sees("dialog", "History", "sam", "Why: Waiting for legal")
    person.press("dialog", "Close")
    assert person.focus_is_in("#tasks")


def test_a_search_delivers_no_rule_and_a_reworded_one_has_not_been_delivered(world, person):
    id = world.rule("Never restart it by day", scope="object:billing")
    person.open()
    person.submit("#search input", "billing", "Search")
    person.sees("#hits", "Never restart it by day")
    assert world.do("rule list")["rules"][0]["delivered"] == "never"
    world.do("recall", query="billing")
    person.sees("#rules", f"delivered {days_ago(0)}", id, "procedure")
    person.press("#rules", "Reword")
    person.submit("dialog [name=text]", "Never restart it", "Save")
    person.sees("#rules", "never delivered")
    assert person.focus_is_in("#rules")


def test_rules_are_added_rejected_retired_and_revoked(world, person):
    world.do("rule prefer", text="Answer briefly")
    person.open()
    world.do("rule propose", text="Skip the tests", confidence=0.95)
    person.press("#queue", "Reject")  # it has come without a reload
    person.sees("#status.bad", "needs a reason")
    person.submit("#queue [name=reason]", "Reckless", "Reject")
    person.sees("#verdicts", "Rejected: Skip the tests", "Why: Reckless")
    person.press("main", "Add a rule")
    person.type("dialog [name=paths]", "db/**")
    person.one("dialog [name=where]").send_keys("e")
    person.submit("dialog [name=text]", "Back up first", "Add")
    person.sees("#rules", "Back up first", "for every project", "db/**")
    for verb, left in (("Revoke", ["Back up first"]), ("Retire", [])):
        person.press("#rules", verb)
        person.submit("dialog [name=reason]", "Old", verb)
        person.sees("#status.good", verb + "d.")
        person.wait(lambda verb=verb: not person.control("#rules", verb))
        assert rules(world) == left


def test_an_entry_opens_whole_and_is_corrected_forgotten_and_restored(world, person):
    first = world.add("The plan", date="3d")
    world.add(
        "Moved the cache\n" + "word " * 300 + "THE END", files=["src/a.py"], link=[f"refines:{first}"], actor="sam"
    )
    person.open()
    person.submit("#search input", "cache", "Search")
    person.press("#hits", "… (cut")
    person.sees("dialog", "THE END", "sam", "src/a.py")
    person.press("dialog", first)
    person.sees("#title", first)
    person.press("dialog", "Correct")
    person.submit("dialog [name=text]", "The new plan", "Save")
    person.sees("dialog", "The new plan", f"corrects {first}")
    assert world.found("plan") == ["The new plan"]
    person.press("dialog", "Forget")
    person.submit("dialog [name=reason]", "Wrong", "Forget")
    person.sees("dialog .mark", "forgotten")
    assert world.found("plan") == ["The plan"]
    person.press("dialog", "Restore")
    person.sees("dialog #status", "Restored")
    assert world.found("plan") == ["The new plan"]


def test_any_day_can_be_reached(world, person):
    world.diary(700)
    wide = max(world.do("read")["lines"], key=lambda line: line["days"])
    person.open()
    person.browser.execute_script("document.querySelector('[name=date]').value = arguments[0]", wide["first"])
    person.press("#go", "Go")
    person.sees("#days", wide["first"] + " 00:00")
    person.press("#days", f"All {wide['days']} days")
    person.press("#days", wide["last"])
    person.sees("#days", wide["last"] + " 00:00")
    person.one("#strip [aria-pressed=true]").send_keys(Keys.END, Keys.ARROW_LEFT)
    person.use(person.browser.switch_to.active_element)
    person.sees("#days", "Day 2 of")
    person.press("#line", "Earlier")
    person.sees("#days", "Day 3 of")
    assert person.one("#strip button").size["width"] >= (24 if person.one("body").size["width"] < 400 else 8)


@pytest.mark.parametrize("person", ["1280 mouse"], indirect=True)
class TestOnce:
    def test_stored_text_stays_text(self, world, person):
        world.diary(200, MARKUP + " day {}")
        world.do("roll", text=MARKUP, **world.do("due")["due"][0])
        world.rule(MARKUP)
        world.do("rule propose", text="x", evidence=[MARKUP])
        world.do("task add", title=MARKUP)
        world.do("decision add", title=MARKUP)
        person.open()
        person.use(person.one("#strip .summed"))
        person.submit("#search input", "day 77", "Search")
        person.press("#tasks", "TASK-001")
        for place in ("#line", "#days", "#rules", "#queue", "#tasks", "#hits", "#verdicts", "#decisions", "dialog"):
            person.sees(place, MARKUP)
        assert (person.browser.title, person.all("img")) == ("app · vardemem", [])

    def test_the_chart_marks_adoptions_and_older_decisions_can_be_reached(self, world, person):
        for number in range(14):
            world.shift = (number - 20) * 86400
            id = world.do("rule propose", text=f"Rule {number}")["id"]
            world.do("rule reject", id=id, reason="No", person=True) if number % 2 else world.do(
                "rule approve", id=id, person=True
            )
        person.open()
        assert (len(person.all("svg circle")), len(person.all("svg .adopted"))) == (14, 7)
        person.sees("#stats", "50% of the last 10", "shows no cause")
        person.press("#verdicts", "Show more (4 left)")
        person.sees("#verdicts", "Approved: Rule 0")

    def test_a_stale_undo_is_refused_and_a_rewording_keeps_newer_changes(self, world, person):
        id = world.do("rule propose", text="Use tabs")["id"]
        person.open()
        person.press("#queue", "Approve")
        person.press("#rules", "Reword")
        world.do("rule edit", id=id, tags="web", person=True)
        person.submit("dialog [name=text]", "Use spaces", "Save")
        person.sees("#rules", "Use spaces", "#web")
        person.press("#queue", "Undo")
        person.sees("#status.bad", "was edited since")
        assert rules(world) == ["Use spaces"]

    def test_a_personal_decision_is_listed_and_undone_only_after_a_question(self, world, person):
        world.do("rule prefer", text="Be brief", **{"global": True})
        person.open()
        person.sees("#queue .mark", "For every project")
        person.press("#queue", "Approve")
        person.press("#verdicts", "Undo")
        person.sees("dialog", "Approved: Be brief")
        person.press("dialog", "Undo")
        person.sees("#waiting", "1 waiting")
        assert world.json("rule", "list", "--global")["rules"] == []

    def test_a_first_visit_explains_itself_and_a_message_clears(self, world, person):
        person.open()
        person.wait(lambda: person.one("#words dd").is_displayed())
        person.sees("main", "import --git", "task add", "decision add", "proposes a rule")
        person.press("main", "Add a rule")
        person.submit("dialog [name=text]", "Be brief", "Add")
        person.sees("#status", "in force")
        person.wait(lambda: not person.text("#status"))

    def test_an_expired_link_and_a_stopped_server_say_what_to_open(self, person):
        person.browser.get(person.http.facts["review"][:-4])
        person.sees("body", "expired", "vardemem serve printed")
        person.open()
        person.http.process.terminate()
        person.wait(lambda: person.one("#offline").is_displayed())
        assert vardemem.OPEN_THE_LINK[:20] in person.text("#offline")
