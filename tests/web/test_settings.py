"""The Settings page, and what every page shares: messages, the focus after a dialog, and the first load."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from tests.support.browser import press, settled, tab, visit
from tests.support.capture_fleet import LocalCollector
from warpwatch.commands import install_command, token, tokens
from warpwatch_collector.store.parts import Damage
from warpwatch_runtime.errors import InputError

PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("settings")) as collector:
        with ThreadPoolExecutor() as pool:  # Enrolling needs an event loop, and Playwright may hold this one.
            for name in ("gpu-1", "gpu-2", "long-" * 20):
                pool.submit(collector.host, name).result()
        yield collector


@pytest.fixture(scope="module")
def signed_in(browser, collector):
    with tab(browser, collector.url, collector.token("admin", "ada"), ("400", "404")) as page:
        yield page


@pytest.fixture
def page(signed_in):
    signed_in.set_viewport_size({"width": 1280, "height": 800})
    visit(signed_in, "/hosts")
    return signed_in


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True))


def cell(page, name, title):
    return row(page, name).locator(f"[data-title='{title}']")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def confirm(page, verb):
    button(page.get_by_role("dialog"), verb).press("Enter")


def run(collector, command, *args):
    flags = ("--url", collector.url, "--token", collector.token("admin", "root"))
    return CliRunner().invoke(command.command, [*args, *flags], catch_exceptions=False).output


def test_install_lines_have_their_own_names_and_revoking_one_says_what_it_does(page, collector):
    visit(page, "/settings")
    for purpose, name in (("", "install line 1 by ada"), ("", "install line 2 by ada"), ("rack 4", "rack 4")):
        page.get_by_label("What the line is for").fill(purpose)
        press(page, "Make the line")
        expect(page.locator(".note b")).to_have_text(name)
        expect(cell(page, name, "Expires")).to_contain_text("in ")
        expect(page.locator("button[aria-busy]")).to_have_count(0)
    button(row(page, "rack 4"), "Revoke").click()
    expect(page.get_by_role("dialog")).to_contain_text("Hosts that have already joined keep reporting")
    confirm(page, "Revoke")
    expect(cell(page, "rack 4", "State")).to_have_text("Revoked")
    expect(cell(page, "rack 4", "Expires")).to_have_text("\N{EN DASH}")
    expect(page.locator(".card", has_text="Add a host")).to_contain_text("its token rack 4 is revoked")
    expect(button(page, "Copy")).to_have_count(0)

    run(collector, install_command, "--name", "rack 5")
    assert "keep reporting" in run(collector, tokens, "revoke", "rack 5")


def test_a_finished_replay_has_nothing_waiting_and_a_revoked_host_is_not_counted(page, collector, tmp_path):
    rows = "".join(f"{1_767_225_600 + second},replay,0,50\n" for second in range(2000))
    (log := tmp_path / "log.csv").write_text(f"time,host,gpu,util_pct\n{rows}")
    with collector.agent("replay", "--replay", log, "--speed", 0) as agent:
        assert agent.wait() == 0
    assert collector.client.host("replay").spooled_samples == 0
    visit(page, "/settings")
    expect(cell(page, "replay", "Samples waiting")).to_have_text("0")
    expect(page.locator("main")).to_contain_text("3 of 4 online · 0 samples lost")

    button(row(page, "gpu-2"), "Revoke").click()
    expect(page.get_by_role("dialog")).to_contain_text("a token made after this")
    confirm(page, "Revoke")
    expect(page.locator("main")).to_contain_text("2 of 3 online · 1 revoked")


@pytest.mark.parametrize("name", ["   ", "\t\u00a0", "\u200b"])
def test_the_api_and_the_commands_refuse_a_blank_name(collector, name):
    for make in (
        lambda name: collector.client.create_token("viewer", name),
        collector.client.install_command,
    ):
        with pytest.raises(InputError, match="cannot be blank"):
            make(name)
    result = CliRunner().invoke(
        token.command, ["--data", collector.folder / "data", "--role", "viewer", "--name", name]
    )
    assert "cannot be blank" in str(result.exception) or "printable characters" in result.output


def test_the_focus_returns_through_an_error_two_dialogs_and_a_redraw(page):
    visit(page, "/settings")
    button(page, "New token").press("Enter")
    page.get_by_label("Name").fill("   ")
    confirm(page, "Create")
    expect(page.locator("dialog .problem")).to_contain_text("cannot be blank")
    expect(button(page, "Create")).to_be_focused()
    page.get_by_label("Name").fill(" wall ")
    confirm(page, "Create")
    confirm(page, "Close")
    expect(button(page, "New token")).to_be_focused()

    button(row(page, "wall"), "Revoke").press("Enter")
    confirm(page, "Revoke")
    expect(cell(page, "wall", "State")).to_have_text("Revoked")
    expect(row(page, "wall")).to_be_focused()  # and not the next token's Revoke


def test_the_focus_stays_with_its_row_when_the_rows_move_behind_a_dialog(page, collector):
    collector.client.create_token("viewer", "older")
    visit(page, "/settings")
    button(row(page, "older"), "Revoke").press("Enter")
    collector.client.create_token("viewer", "newer")
    page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")  # which refreshes the page
    expect(page.locator("main")).to_contain_text("newer")
    page.keyboard.press("Escape")
    expect(button(row(page, "older"), "Revoke")).to_be_focused()


def test_the_focus_stays_in_place_when_a_dialog_changes_the_view_or_removes_its_button(page, collector):
    visit(page, "/workloads")
    button(page, "Custom").press("Enter")
    confirm(page, "Show")
    expect(button(page, "Zoom out")).to_be_visible()
    expect(page.locator(".heading button", has_text="\N{EN DASH}")).to_be_focused()

    collector.client.add_schedule("nightly", cron="0 3 * * *")
    visit(page, "/schedules")
    button(page, "Remove").press("Enter")
    confirm(page, "Remove")
    expect(page.locator(":focus")).to_contain_text("No schedules")
    expect(page.locator(".card :focus")).to_have_count(1)


def test_on_a_phone_each_revoke_is_beside_its_name(page):
    page.set_viewport_size(PHONE)
    visit(page, "/settings")
    rows = page.get_by_role("row").filter(has=button(page, "Revoke")).all()
    assert len(rows) > 3
    for each in rows:
        button(each, "Revoke").scroll_into_view_if_needed()
        expect(button(each, "Revoke")).to_be_in_viewport(ratio=0.95)
        expect(each.get_by_role("cell").first).to_be_in_viewport(ratio=0.3)
        assert each.bounding_box()["width"] < PHONE["width"]


def test_messages_show_commands_as_code_and_names_keep_their_backticks(browser, collector):
    collector.client.create_token("viewer", "`mine`")
    collector.parts.damage.add([Damage(table="events", part="all_1_1_0", rows=3)])
    with tab(browser, collector.url, allowed_errors=("401", "404")) as page:
        page.goto("/#/hosts/nobody")
        for typed in ("wrong", collector.token("admin")):
            page.get_by_label("Token").fill(typed)
            press(page, "Sign in")
            expect(page.locator(".problem code").first).to_contain_text("warpwatch ")
        expect(page.locator("main .problem code").first).to_have_text("warpwatch hosts")
        expect(page.locator(".banner code")).to_have_text("warpwatch store repair")
        page.evaluate("async () => (await import('/static/components/widgets.js')).toast('Run `<i>`.')")
        expect(page.locator(".toast code")).to_have_text("<i>")
        assert "`" not in page.locator("body").inner_text()
        visit(page, "/settings")
        expect(row(page, "`mine`")).to_be_visible()


def test_a_first_visit_names_its_modules_at_once_and_asks_for_the_map_before_they_load(browser, collector):
    with tab(browser, collector.url) as page:
        asked, held = Counter(), []
        page.on("request", lambda request: asked.update([request.url[len(collector.url) :].split("?")[0]]))
        page.route("**/static/app.js", lambda route: held.append(route))
        with page.expect_response("**/views/heat-map?*"):
            page.goto(f"/#token={collector.token('viewer')}", wait_until="commit")
        held[0].continue_()
        settled(page)
        named = page.locator("head :is([rel=modulepreload], script)").evaluate_all(
            "(nodes) => nodes.map((node) => node.getAttribute('href') ?? node.getAttribute('src'))"
        )
        assert {path for path in asked if path.endswith(".js")} == set(named)
        assert (asked["/api/v1/views/heat-map"], asked["/api/v1/session"]) == (1, 1)


def test_a_phone_shows_the_whole_of_the_current_section(page):
    page.set_viewport_size(PHONE)
    for route in ("/settings", "/"):
        visit(page, route)
        expect(page.locator(".sections [aria-current]")).to_be_in_viewport(ratio=0.99)
