"""The page of `maskforge report`, in Chromium."""

import base64
import contextlib
import json
import math
import os
import re
import shutil
import sqlite3

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

HOSTILE = "</script><img src=x onerror=alert(1)><!-- \"'&amp; ü \u2028 ${1} @script@"


def change(database, script):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)


@pytest.fixture(scope="module")
def model(tmp_path_factory, command):
    """Two tuned layers of 32x64, with a quarter and a half of their blocks."""
    folder = tmp_path_factory.mktemp("model")
    layers = []
    for name, step in (("fc10", 4), ("fc9", 2)):
        blocks = np.add.outer(range(4), range(8)) % step == 0
        np.save(folder / name, np.kron(blocks, np.ones((8, 8), np.float32)))
        layers.append({"name": name, "file": f"{name}.npy", "block": [8, 8], "batches": [1, 16]})
    layers.append(layers[1] | {"name": HOSTILE, "batches": [4]})
    (folder / "model.json").write_text(json.dumps({"layers": layers}))
    command(
        "tune",
        folder / "model.json",
        "--device",
        "cpu",
        "--threads",
        "1",
        "--effort",
        "quick",
        "--db",
        folder / "tuned.db",
    )
    # Times that the expected figures can be worked out from.
    change(
        folder / "tuned.db", "UPDATE winners SET time_us = iif(layout = 'dense', 60, 10 * problem)"
    )
    return folder


@pytest.fixture
def database(model, tmp_path):
    return shutil.copy(model / "tuned.db", tmp_path / "model.db")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser, database, command):
    """Opens the database's page, which must never complain, ask or fetch."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800})
    events = []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request))

    def show(*flags):
        command("report", "--db", database, "-o", database.with_suffix(".html"), *flags)
        page.goto(database.with_suffix(".html").as_uri())
        return page

    yield show
    assert not re.search("NaN|undefined|null|Infinity", page.inner_html("main"))
    page.close()
    assert events == []


def column(page, title):
    """The first line of each cell."""
    index = page.locator("th").all_inner_texts().index(title)
    cells = page.locator(f".row > td:nth-child({index + 1})")
    return cells.evaluate_all("cells => cells.map(cell => cell.firstChild.textContent)")


def sort_by(page, title):
    page.get_by_role("button", name=title, exact=True).click()


def test_the_figures_are_the_database_s(show, database, command):
    winners = json.loads(command("db", "list", "--db", database, "--json").stdout)
    page = show()
    shown = zip(
        *(column(page, title) for title in ("Layer", "Batch", "Time", "Speed-up")), strict=True
    )
    assert set(shown) == {
        (
            each["names"][0],
            str(each["batch"]),
            f"{each['time_us']:.1f} µs",
            f"{60 / each['time_us']:.2f}×",
        )
        for each in winners
    }
    assert sorted(column(page, "Density")) == ["25%"] * 2 + ["50%"] * 3
    total = sum(each["time_us"] for each in winners if each["batch"] == 1)
    assert page.locator(".total strong").first.inner_text() == f"{120 / total:.2f}×"

    page.fill("#find", HOSTILE)
    [problem] = json.loads(command("db", "show", HOSTILE, "--db", database, "--json").stdout)
    times = [trial["time_us"] for trial in problem["trials"]]
    assert re.search(rf"\b{len(times)} trials?, median", page.inner_text(".row"))
    assert float(re.search(r"median ([\d.]+)", page.inner_text(".row"))[1]) == pytest.approx(
        np.median(times) / min(times), rel=0.05
    )


def test_winners_for_energy_show_their_joules_and_watts(show, database):
    assert "Energy" not in show().locator("th").all_inner_texts()
    change(
        database,
        """UPDATE problems SET parameters = json_set(parameters, '$.objective', 'energy')
             WHERE batch = 4;
           CREATE TABLE energy AS SELECT problem, layout, iif(layout = 'dense', 0.15, 0.055) AS
             joules, iif(layout = 'dense', 690, 540) AS watts FROM winners""",
    )
    page = show()
    assert set(column(page, "Energy")) == {"–"}
    page.select_option("#device", index=1)
    assert page.inner_text("#subtitle").endswith("least energy")
    assert column(page, "Energy") == ["55.0 mJ, 540 W"]
    assert "55.0 mJ against 150 mJ" in page.inner_text(".total")
    assert "dense 150 mJ, 690 W" in page.inner_text(".row")
    page.click(".row")
    assert "150 mJ, 690 W" in page.inner_text(".details")


def test_a_filter_leaves_out_the_other_names_of_a_problem(show, database):
    change(database, "INSERT INTO names SELECT problem, 'a twin' FROM names WHERE name = 'fc10'")
    assert column(show("--name", "fc1*"), "Layer") == ["fc10"] * 2


def test_each_row_has_its_mask_s_picture(show, model, tmp_path, command):
    page = show("--name", "fc10")
    command(
        "mask", "show", model / "fc10.npy", "--block", 8, "--size", 256, "-o", tmp_path / "m.png"
    )
    images = page.locator(".row img").evaluate_all("all => all.map(i => [i.src, i.naturalWidth])")
    encoded = base64.b64encode((tmp_path / "m.png").read_bytes()).decode()
    assert images == [[f"data:image/png;base64,{encoded}", 256]] * 2


def test_names_stay_text(show):
    page = show()
    page.fill("#find", "onerror")
    page.locator("#speedups .point").hover()
    assert page.locator("#tooltip b").text_content() == HOSTILE
    page.locator("#speedups .point").click()
    assert page.locator(".details dd").first.text_content() == HOSTILE
    assert page.locator("img[onerror]").count() == 0


def test_columns_sort_both_ways_with_the_unknown_last(show, database):
    change(database, "DELETE FROM winners WHERE problem = 2 AND layout = 'dense'")
    page = show()
    assert column(page, "Layer")[1:] == ["fc9", "fc9", "fc10", "fc10"]
    sort_by(page, "Batch")
    assert column(page, "Batch") == ["1", "1", "4", "16", "16"]
    sort_by(page, "Speed-up")
    assert column(page, "Speed-up") == ["6.00×", "2.00×", "1.50×", "1.20×", "–"]
    page.keyboard.press("Enter")
    assert column(page, "Speed-up") == ["1.20×", "1.50×", "2.00×", "6.00×", "–"]


def test_the_roofline_says_where_its_peaks_come_from(show, database):
    change(database, "UPDATE winners SET time_us = iif(layout = 'dense', 64, 32)")
    page = show("--name", "fc10")
    # The dense winner does 2 x 16 x 32 x 64 FLOP in 64 us, and the sparse one a quarter in 32.
    caption = page.inner_text("#peaks")
    assert re.search(r"0.00102 TFLOP/s is the most .* dense layout, on fc10 at batch 16", caption)
    assert "not the device's limit" in caption
    assert page.locator("#roofline .seen").count() == 2
    roof = page.locator("#roofline .guide").last.evaluate("path => path.getBBox().y")
    heights = page.locator("#roofline .point").evaluate_all(
        "all => all.map(p => p.cy.baseVal.value)"
    )
    below = sorted(height - roof for height in heights)
    assert below[1] / below[0] == pytest.approx(math.log(32) / math.log(2), rel=0.01)

    page.fill("#peak-flop", "0.5")
    assert "0.5 TFLOP/s is what you entered" in page.inner_text("#peaks")
    assert page.locator("#roofline .seen").count() == 1


def test_training_and_unmeasured_winners_claim_no_speed_up(show, database, model, command):
    layer = ["tune", model / "fc9.npy", "--block", 8, "--batch", 2, "--db", database]
    command(*layer, "--live", "--device", "cpu", "--threads", 1, "--effort", "quick")
    command(*layer, "--no-measure", "--arch", "x86-64")
    page = show()
    page.select_option("#batch", "2")
    assert {"linear_dx", "linear_dw"} <= set(page.inner_text("tbody").split())
    assert set(column(page, "Speed-up")) == {"–"}
    assert page.locator("#roofline .point").count() == 3
    page.select_option("#device", index=1)
    assert column(page, "Time") == ["–"]
    assert "never measured: 1 of 1" in page.inner_text("#notice")
    assert page.locator(".point").count() == 0
    page.click(".row")


def test_stale_and_damaged_records_are_marked(show, database):
    change(
        database,
        """UPDATE winners SET generator = 'old', config = '{' WHERE problem = 1;
           UPDATE masks SET pattern = x'00' WHERE blocks = 8""",
    )
    page = show()
    assert re.search("Stale.*: 1 of 5.*Damaged.*: 2 of 5", page.inner_text("#notice"))
    for row in page.locator(".row").all():
        row.click()
    assert page.locator(".details").count() == 5


def test_a_long_page_has_every_layer_in_light_and_dark_and_fits_a_phone(show, database):
    change(
        database,
        """CREATE TEMP TABLE copies AS WITH RECURSIVE n(i) AS
             (SELECT 6 UNION ALL SELECT i + 1 FROM n WHERE i < 500) SELECT i FROM n;
           INSERT INTO problems SELECT i, mask_hash, operation,
             json_set(parameters, '$.threads', i), arch, device, processors, batch
             FROM problems, copies WHERE id = 1;
           INSERT INTO problem_masks SELECT i, 0, mask FROM problem_masks, copies WHERE problem = 1;
           INSERT INTO names SELECT i, 'layer.' || i FROM copies;
           CREATE TEMP TABLE more AS SELECT winners.* FROM winners, copies
             WHERE problem = 1 AND layout = 'bsr';
           UPDATE more SET problem = rowid + 5, time_us = rowid;
           INSERT INTO winners SELECT * FROM more""",
    )
    page = show()
    assert page.locator("#roofline .point").count() == 500
    page.keyboard.press("End")
    page.locator(".row").nth(150).wait_for()
    page.locator("#roofline .point").last.dispatch_event("click")
    assert page.locator(".details dd").first.inner_text() == "layer.500"
    assert page.locator(".row").count() == 500
    sort_by(page, "Time")
    sort_by(page, "Time")
    assert column(page, "Layer")[0] == "layer.500"

    def lightness(of):
        colour = page.evaluate(f"getComputedStyle(document.body).{of}")
        return int(re.search(r"\d+", colour)[0])

    assert lightness("backgroundColor") > 200 > 50 > lightness("color")
    page.emulate_media(color_scheme="dark")
    assert lightness("color") > 200 > 50 > lightness("backgroundColor")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_nothing_is_written_for_no_winners_or_over_a_database(database, tmp_path, command):
    before = database.read_bytes()
    assert "database" in command("report", "--db", database, "-o", database, status=2).stderr
    assert database.read_bytes() == before
    output = ["-o", tmp_path / "page.html"]
    assert (
        "no such file"
        in command("report", "--db", tmp_path / "absent.db", *output, status=2).stderr
    )
    assert (
        "no such winners"
        in command("report", "--db", database, "--name", "x", *output, status=1).stderr
    )
    assert not (tmp_path / "page.html").exists()
