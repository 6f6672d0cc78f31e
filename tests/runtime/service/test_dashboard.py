"""The dashboard and the shared page, in Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from commandline import Terminal, mea, plan_file
from projects import Signal, contract
from scripted import KEY, KEY_ENV, Model
from serving import TOKEN, Service, chromium
from tasks import DONE, Team, agents, execute, order, requirement

MARKUP = "</script><img src=x onerror=alert(1)>"
ESCAPE, SHOWN_ESCAPE = "\x1b[31m", "\\x1b[31m"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium, as `chromium` on PATH")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, a breach of the content policy, or a request to anywhere else."""
    page, faults = browser.new_page(reduced_motion="reduce"), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    own = re.compile(r"http://127\.0\.0\.1:|file:|data:")
    page.on("request", lambda asked: (not own.match(asked.url) or TOKEN in asked.url) and faults.append(asked.url))
    yield page
    page.close()
    assert not faults


def status(page):
    return page.locator(".page .badge")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_start_a_run_watch_it_open_its_failed_audit_and_apply(page, project, tmp_path):
    gate = Signal(tmp_path / "gate")
    plan = f"""
        [[contract]]
        id = "slow"
        run = "echo working; {gate.wait}; echo new > a"
        mounts = {gate.mounts}
        writes = ["a"]
        checks = ["true"]

        [[contract]]
        id = "wrong"
        run = "echo tried > b"
        reads = ["a"]
        writes = ["b"]
        checks = ["echo 'expected 2, got 3'; false"]
    """
    with Service(project, "--allow-mount", gate.folder) as service:
        page.goto(service.link)
        expect(page.get_by_text("No runs yet")).to_be_visible()
        assert TOKEN not in page.url
        button(page, "New run").click()
        page.get_by_label("Plan, in TOML").fill(plan.replace("reads", "reeds"))
        button(page, "Start").click()
        expect(page.get_by_role("alert")).to_contain_text("reeds")
        page.get_by_label("Plan, in TOML").fill(plan)
        page.get_by_label("Apply verified work").uncheck()
        button(page, "Start").click()

        expect(page.get_by_role("link", name="wrong")).to_contain_text("reads a, and slow writes a")
        page.get_by_role("link", name="Graph").click()
        expect(page.locator(".edge.conflict")).to_have_count(1)
        page.locator(".node.busy").click()
        expect(page.locator(".terminal")).to_have_text("working")
        # The page hears of a closed drawer a frame later, and may be drawn again before that.
        page.get_by_role("dialog").evaluate("drawer => { drawer.close(); dispatchEvent(new Event('hashchange')); }")
        expect(page).to_have_url(re.compile("/graph$"))
        page.get_by_role("link", name="Overview").click()
        gate.give()
        expect(status(page)).to_have_text("failed")

        page.get_by_role("link", name="verified slow").focus()
        page.keyboard.press("ArrowUp")
        page.keyboard.press("Enter")
        expect(page.locator(".terminal")).to_have_text("expected 2, got 3")
        expect(page.locator(".line.added")).to_contain_text("+tried")
        page.keyboard.press("Escape")

        assert not (project / "a").exists()
        button(page, "Apply").click()
        button(page.get_by_role("dialog"), "Apply").click()
        expect(button(page, "Undo")).to_be_visible()
        assert os.listdir(project) == ["a"]

        service.kill()
        expect(page.get_by_text("The service does not answer")).to_be_visible()
        service.start()
        expect(page.get_by_text("The service does not answer")).to_be_hidden()


def test_sign_in_and_answer_a_question_on_a_narrow_screen(page, project):
    page.set_viewport_size({"width": 360, "height": 720})
    with Service(project) as service:
        run = service.submit(contract("publish", "echo sent > a", ["a"], effect="irreversible"))
        page.goto(f"{service.url}/#/runs/{run}")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator(".question")).to_contain_text("publish can't be undone")
        assert page.locator("html").evaluate("node => node.scrollWidth") == 360
        button(page, "yes").click()
        expect(status(page)).to_have_text("completed")
        assert project.read("a") == "sent\n"
        page.goto(f"{service.url}/#/runs/none")
        expect(page.get_by_role("alert")).to_contain_text("There is no run")


def test_a_task_is_started_answered_given_more_rounds_and_amended(page, project):
    def make(name):
        work = order(f"make-{name}", f"echo 1 > {name}", name, f"test -s {name}", name)
        return execute(work, requirements=[requirement(name, f"$ test -s {name}")])

    with Model(Team([{"action": "ask", "question": "Which file?"}, make("a"), DONE, make("b"), DONE])) as model:
        table = agents(model)
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        project.write({"mea.toml": f"guards = ['true guard']\n[task]\nmax_rounds = 2\n[agents]\n{lines}"})
        url = table["base_url"]
        flags = ["--allow-secret", f"{KEY_ENV}={url}", "--allow-network", url.split("/")[2]]
        with Service(project, *flags, **{KEY_ENV: KEY}) as service:
            page.goto(service.link)
            button(page, "New run").click()
            button(page, "Task").click()
            page.get_by_label("What should be done?").fill("Make a file.")
            button(page, "Start").click()
            page.get_by_label("Your answer").fill("a")
            page.keyboard.press("Enter")
            expect(status(page)).to_have_text("stopped")
            button(page, "Resume").click()
            page.get_by_label("Rounds").fill("9")
            page.keyboard.press("Enter")
            expect(status(page)).to_have_text("completed")
            expect(page.get_by_role("row", name="manager")).to_be_visible()

            button(page, "Amend").click()
            page.get_by_label("What should be different?").fill("Make b too.")
            button(page.get_by_role("dialog"), "Amend").click()
            page.get_by_role("link", name="Evidence").click()
            expect(page.locator("summary", has_text="$ test -s b")).to_contain_text("completed")
            expect(status(page)).to_have_text("completed")
            expect(page.get_by_text("true guard")).to_be_visible()
            page.locator("summary", has_text="$ test -s b").click()
            page.locator("a.chip", has_text="make-b").click()
            expect(page.get_by_role("dialog").get_by_label("Trajectory").first).to_contain_text("echo 1 > b")

            (run,) = service.get("runs")["runs"]
            report = service.get(f"runs/{run['run_id']}")
            assert service.get(f"runs/{run['run_id']}/overview")["report"].items() <= report.items()
    assert sorted(os.listdir(project)) == ["a", "b", "mea.toml"]


def shows_only_text(page, url):
    page.goto(url)
    page.locator(".contract-row").first.click()
    drawer = page.get_by_role("dialog")
    expect(drawer.get_by_role("heading", level=2)).to_contain_text(f"<img src=x>{SHOWN_ESCAPE}\\xff")
    expect(drawer.locator(".terminal")).to_have_text([f"{MARKUP}{SHOWN_ESCAPE}"] * 2)
    expect(drawer.locator(".line.added")).to_contain_text(f"{MARKUP}{SHOWN_ESCAPE}")
    expect(drawer.locator("summary").last).to_contain_text(f"<img src=x>{SHOWN_ESCAPE}")
    page.keyboard.press("Escape")
    for tab, text in (("Graph", "<img src=x>"), ("Evidence", "<i>guard"), ("Changes", "+fine")):
        page.get_by_role("link", name=tab).click()
        expect(page.locator("main .card").last).to_contain_text(text)
        assert page.locator("img").count() == 0


def test_markup_and_escapes_stay_text_when_served_and_in_the_shared_page(page, project, tmp_path):
    project.write({f"in/<img src=x>{ESCAPE}\udcff": "", "text": f"{MARKUP}{ESCAPE}\n"})
    odd = contract("odd", "tee {item} < text", ["{item}"], "cat text; false", each="in/*")
    with Service(project) as service:
        run = service.submit(odd, contract("fine", "echo fine > a", ["a"]), guards=["echo '<i>guard'"])
        assert service.finish(run)["contracts"][0]["id"].endswith("\udcff")
        page.goto(service.link)
        page.locator("a.run-row").click()
        expect(page).to_have_url(re.compile(run))
        shows_only_text(page, page.url)
    (tmp_path / "report.html").write_bytes(mea(project, "report", "--html").stdout)
    shows_only_text(page, (tmp_path / "report.html").as_uri())
    assert button(page, "Undo").count() == 0


def test_a_long_list_holds_only_the_rows_in_sight(page, project, tmp_path):
    waiting = contract("item", "true", each=[f"n{number:04}" for number in range(3000)], needs=["first"])
    with Service(project) as service:
        run = service.submit(contract("first", "false"), waiting)
        service.finish(run)
        page.goto(service.link)
        page.locator("a.run-row").click()
        page.locator(".contract-row").first.press("End")
        expect(page.get_by_role("link", name="item:n2999")).to_be_focused()
        assert page.locator(".contract-row").count() < 50
        page.get_by_label("Filter contracts").fill("n123")
        expect(page.locator(".contract-row")).to_have_count(10)
        page.get_by_role("link", name="Graph").click()
        expect(page.locator(".node")).to_have_count(2)


def test_mea_run_with_a_dashboard_leads_to_its_run(page, project, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER", "true")
    gate = Signal(tmp_path / "gate")
    plan = plan_file(project, contract("slow", gate.wait, mounts=gate.mounts))
    with Terminal(project, "run", plan, "--dashboard", "--accept-grants") as terminal:
        terminal.until("&follow")
        page.goto(re.search(rb"http://\S+&follow", terminal.seen)[0].decode())
        expect(status(page)).to_have_text("running")
        gate.give()
        terminal.until("press Enter")
        expect(status(page)).to_have_text("completed")
        terminal.type(b"\n")
        assert terminal.finish() == 0
