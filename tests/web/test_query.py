"""The Query page shows what ClickHouse answered, and says what its chart leaves out."""

import csv
import time
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import press, settled, tab, visit
from tests.support.capture_fleet import LocalCollector
from tests.support.waiting import until

START = "toDateTime('2026-01-05 00:00:00')"
EXACT = {
    "toDate('2026-01-05')": "2026-01-05",
    "toDate32('1950-03-01')": "1950-03-01",
    START: "2026-01-05T00:00:00Z",
    "toDateTime('2026-01-05 00:00:00', 'Asia/Tokyo')": "2026-01-05T00:00:00+09:00",
    "toDateTime64('2026-07-05 23:00:00.123456789', 9, 'America/St_Johns')": (
        "2026-07-05T23:00:00.123456789-02:30"
    ),
    "18446744073709551615": "18446744073709551615",
    "-9007199254740993": "-9007199254740993",
    f"toInt128('{-(2**127)}')": str(-(2**127)),
    "toDecimal128('-12345678901234567890.123456789', 9)": "-12345678901234567890.123456789",
    "toFloat32(0.1)": "0.1",
    "nan": "nan",
    "-inf": "-inf",
    "[9007199254740993, NULL]": "[9007199254740993,null]",
    "map('k', (9007199254740993, inf, '1'))": '{"k":[9007199254740993,"inf","1"]}',
    "true": "true",
}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("query")) as collector:
        yield collector


@pytest.fixture(scope="module")
def page(browser, collector):
    with tab(browser, collector.url, collector.token("admin"), allowed_errors=("400",)) as page:
        visit(page, "/query")
        yield page


@pytest.fixture(params=["America/Los_Angeles", "Pacific/Kiritimati"])
def abroad(page, request):
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTimezoneOverride", {"timezoneId": request.param})
    assert abs(page.evaluate("() => new Date().getTimezoneOffset()")) >= 7 * 60
    yield page
    session.detach()


def start(page, sql):
    page.get_by_label("SQL").fill(sql)
    press(page, "Run")


def run(page, sql):
    start(page, sql)
    expect(page.get_by_text("Running…")).to_have_count(0)
    assert page.locator(".problem:visible").all_inner_texts() == []
    settled(page)


def first_column(page):
    return page.locator("tbody td:first-child").all_inner_texts()


def exported(page):
    with page.expect_download() as download:
        press(page, "Export query as CSV")
    with download.value.path().open(newline="") as file:
        return list(csv.reader(file))[1:]


def drawn(page):
    """Each line's values, by its name."""
    values = page.locator(".plot").evaluate("(plot) => plot.data.map(({ y }) => y)")
    return dict(zip(page.locator(".legend .name").all_inner_texts(), values, strict=True))


def test_every_type_is_exact_in_the_table_and_the_csv(abroad):
    run(abroad, f"SELECT {', '.join(EXACT)}, NULL, '-1'")
    assert abroad.locator("tbody td").all_inner_texts() == [*EXACT.values(), "null", "-1"]
    assert exported(abroad) == [[*EXACT.values(), "", "'-1"]]


def test_programs_get_plain_json_unless_they_ask_for_text(collector):
    def answer(**more):
        body = {"sql": "SELECT 9007199254740993 AS n, nan AS x", **more}
        headers = {"Authorization": f"Bearer {collector.token('admin')}"}
        return httpx.post(f"{collector.url}/api/v1/query", json=body, headers=headers, verify=False).json()

    assert answer() == {"columns": ["n", "x"], "rows": [[9007199254740993, None]]}
    assert answer(as_text=True) == {
        "columns": ["n", "x"],
        "rows": [["9007199254740993", "nan"]],
        "types": ["UInt64", "Float64"],
    }


@pytest.mark.parametrize("day", ["toDate('2026-01-05')", START, "toDateTime('2026-01-05', 'Asia/Tokyo')"])
def test_a_chart_keeps_the_dates_of_its_table(abroad, day):
    run(abroad, f"SELECT {day} + toIntervalDay(number) AS day, number AS n FROM numbers(3)")
    times = abroad.locator(".plot").evaluate("(plot) => plot.data[0].x")
    assert times == [f"2026-01-0{n}T00:00:00.000" for n in (5, 6, 7)]
    abroad.locator(".scrub").press("ArrowLeft")
    expect(abroad.locator(".chart .at")).to_contain_text("2026-01-06")


@pytest.mark.parametrize(
    ("kind", "falling", "last"),
    [
        ("Int128", ["9007199254740993", "9007199254740992", "-2", "-10"], []),
        ("Decimal(38, 20)", ["1.5", "1.25000000000000000002", "1.25000000000000000001", "-3"], []),
        ("Float64", ["inf", "1e21", "0.5", "0.25", "-inf"], ["nan"]),
    ],
)
def test_numbers_sort_by_their_exact_value(page, kind, falling, last):
    run(page, f"SELECT CAST(arrayJoin({[*last, *falling[::-1]]}), '{kind}') AS n")
    page.locator("th button").click()
    assert first_column(page) == falling + last
    page.locator("th button").click()
    assert first_column(page) == falling[::-1] + last


def test_a_sort_ends_with_its_query(page):
    run(page, "SELECT number AS n FROM numbers(3) ORDER BY n")
    press(page, "n")
    assert exported(page) == [["2"], ["1"], ["0"]]
    run(page, "SELECT number AS n FROM numbers(4) ORDER BY n")
    assert (first_column(page), exported(page)) == (list("0123"), [[n] for n in "0123"])


def test_a_chart_keeps_short_peaks_and_breaks_where_rows_are_missing(page):
    temperature = "multiIf(number BETWEEN 5001 AND 5004, 95, number = 77, -5, 60)"
    rows = "numbers(10800) WHERE number NOT BETWEEN 8000 AND 9000"
    run(page, f"SELECT {START} + number AS time, {temperature} AS temp_c FROM {rows}")
    values = drawn(page)["temp_c"]
    assert set(values) == {-5, 60, 95, None} and values.count(None) == 1 and len(values) < 2000
    expect(page.locator(".legend")).to_contain_text("-5 to 95")


@pytest.mark.parametrize(
    ("more", "names"),
    [
        ("number % 2 AS gpu,", ("gpu 0", "gpu 1")),
        ("number % 2 AS card,", ("card 0", "card 1")),
        ("['a', 'b'][number % 2 + 1] AS host, toString(number) AS message,", ("a", "b")),
        ("", ("util, highest", "util, lowest")),
    ],
)
def test_series_are_drawn_apart(page, more, names):
    run(page, f"SELECT {START} + intDiv(number, 2), {more} if(number % 2, 30, 90) AS util FROM numbers(8)")
    assert drawn(page) == {names[0]: [90] * 4, names[1]: [30] * 4}
    expect(page.get_by_text("Several rows have the same time")).to_have_count(0 if more else 1)


def test_rows_about_different_things_are_not_joined_by_a_line(page):
    run(page, f"SELECT {START} + number AS seen, ['a', 'b'][number + 1] AS host, number FROM numbers(2)")
    assert page.locator(".ranking .name").all_inner_texts() == ["a", "b"]


def test_a_chart_of_lines_says_what_it_leaves_out(page):
    time = f"if(number = 0, NULL, {START} + intDiv(number, 12))"
    value = "if(number = 20, inf, number % 12)"
    run(page, f"SELECT {time} AS time, number % 12 AS gpu, {value} AS x, [1] AS list FROM numbers(36)")
    assert list(drawn(page)) == [f"gpu {n}" for n in (1, 2, 3, 8, 9, 10, 11, 0)]
    assert page.locator(".card .note").all_inner_texts() == [
        "The chart shows 8 of 12 lines: those with the highest and the lowest values.",
        "Not drawn: 1 row with no time.",
        "Not drawn: 1 value of null, nan or inf.",
        "Columns not drawn: list.",
    ]


def test_bars_run_both_ways_from_zero_and_say_what_they_leave_out(page):
    change = "[-10, 30, nan][number % 3 + 1]"
    run(page, f"SELECT toString(number), {change} AS change, 9007199254740993 AS big FROM numbers(25)")
    loss, gain = (page.locator(".track > span").nth(at).bounding_box() for at in (0, 1))
    assert loss["x"] + loss["width"] == pytest.approx(gain["x"], abs=1)
    assert gain["width"] == pytest.approx(3 * loss["width"], abs=1)
    assert page.locator(".ranking b").all_inner_texts()[:3] == ["-10", "30", "nan"]
    assert page.locator(".card .note").all_inner_texts() == [
        "The chart shows the first 20 of 25 rows.",
        "Columns not drawn: big.",
    ]
    page.get_by_label("Column to draw").select_option(label="big")
    expect(page.locator(".ranking b").first).to_have_text("9,007,199,254,740,993")


def test_an_answer_never_stands_under_another_query(page):
    run(page, "SELECT 'first'")
    held = []
    page.route("**/api/v1/query", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/v1/query"):
        start(page, "SELECT 'slow'")
    expect(page.get_by_text("Running…")).to_be_visible()
    assert first_column(page) == []
    with page.expect_event("requestfailed", lambda request: "slow" in request.post_data):
        run(page, "SELECT 'quick'")
    held[0].continue_()
    assert first_column(page) == ["quick"] and quote("'quick'") in page.url

    edited = page.get_by_text("has been edited since it was run")
    expect(edited).to_be_hidden()
    page.get_by_label("SQL").fill("SELECT nothing")
    expect(edited).to_be_visible()
    press(page, "Run")
    expect(page.locator(".problem")).to_contain_text("nothing")
    assert first_column(page) == []


def test_long_text_can_be_read(page):
    run(page, "SELECT repeat('x', 600), 'two\n  lines', repeat('word ', 400) || 'end'")
    page.get_by_text("All 2,003 characters").click()
    cells = page.locator("tbody td")
    assert cells.all_inner_texts()[:2] == ["x" * 600, "two\n  lines"]
    assert cells.last.inner_text().endswith("word end")
    assert cells.evaluate_all("(cells) => cells.every((cell) => cell.scrollWidth <= cell.clientWidth)")


def test_a_long_name_leaves_its_end_in_the_bars(page):
    run(page, "SELECT repeat('node-', 60) AS host, number AS gpu, 50.5 AS util FROM numbers(2)")
    name = page.locator(".ranking .name").last
    assert name.inner_text().endswith("gpu 1") and name.evaluate("(n) => n.scrollWidth <= n.clientWidth")


def test_replaced_queries_are_stopped(page, collector):
    def running():
        sql = "SELECT query FROM system.processes WHERE query LIKE '%sipHash64%' AND query LIKE '/*%'"
        return collector.parts.database.select(sql)["query"].to_pylist()

    for n in range(3):
        start(page, f"SELECT sum(sipHash64(number)) AS slow{n} FROM numbers(1000000000000)")
        until(lambda n=n: any(f"slow{n}" in each for each in running()))
    run(page, "SELECT 'fast'")
    assert first_column(page) == ["fast"]
    until(lambda: not running())


def test_unrun_sql_outlasts_a_visit_to_another_page_but_not_a_link(page):
    page.get_by_label("SQL").fill("SELECT 'unrun'")
    visit(page, "/hosts")
    page.go_back()
    expect(page.get_by_label("SQL")).to_have_value("SELECT 'unrun'")
    visit(page, "/query?sql=SELECT+2")
    expect(page.get_by_label("SQL")).to_have_value("SELECT 2")


def test_the_example_of_xids_finds_imported_ones(page, collector, tmp_path):
    (log := tmp_path / "log.csv").write_text(
        f"time,host,gpu,util_pct,xid\n{int(time.time()) - 60},old,1,0,79\n"
    )
    collector.client.import_log(log)
    collector.parts.samples.roll_up_minutes()
    collector.parts.samples.roll_up_hours()
    press(page, "Xids and other events")
    expect(page.locator("tbody td")).to_contain_text(["old", "1", "xid", "79"])
