"""The pages and sheets that steerlet writes, and report.html in a real browser."""

import base64
import csv
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import tiny

from steerlet.evaluation import plots
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts

SLY = "</p><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> $x^$"
# It stands beside the report, and measures it in frames of two widths.
PROBE = """<iframe width=360 srcdoc="{0}"></iframe><iframe width=1300 srcdoc="{0}"></iframe><pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
[frames[0], frames[1]].map(({{document: page}}) =>
({{
  title: page.title, text: page.body.innerText,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  images: [...page.images].map(image => image.naturalWidth > 0), shaded: page.querySelectorAll("span").length,
  hidden: [...page.querySelectorAll(".wide")].map(table => table.scrollWidth > table.clientWidth),
  rows: new Set([...page.querySelectorAll(".group div")].map(card => card.offsetTop)).size
}})))</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_fits_narrow_and_wide_windows_and_text_stays_text(tmp_path):
    row = {f"measure_{n}": 0.5 for n in range(8)}
    ends = {f"{name}_interval": [0.25, 0.75] for name in row}
    parts = [
        Table(SLY, [{"method": SLY, **row}], {"method": "", **dict.fromkeys(row, ".1%")}),
        Table("Intervals", [{**row, **ends}], dict.fromkeys(row, ".1%")),
        Plot(SLY, plots.lines({SLY: ([1, 2], [3, 4])}, "x", "y"), SLY),
        Texts(SLY, [[Passage(SLY, SLY, [("w" * 300, 0), (SLY, 2.0)])] * 3]),
    ]
    Report("Title", {"LM": "a/" * 100}, parts, [SLY]).write(tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(
        PROBE.format(html.escape((tmp_path / "report.html").read_text("utf-8"))), "utf-8"
    )
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = [*(f"--disable-{name}" for name in quiet), "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (os.getuid() == 0)  # Chromium will not start as root otherwise.
    command = ["chromium", "--headless", *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", "probe.html"]
    page = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True).stdout
    narrow, wide = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", page)[1]))
    for seen in (narrow, wide):
        assert (seen["title"], seen["overflow"], seen["images"], seen["shaded"]) == ("Title", 0, [True], 3)
        assert seen["text"].count(SLY) == 15
    assert (narrow["rows"], wide["rows"]) == (3, 1)
    assert (narrow["hidden"][1], wide["hidden"][1]) == (True, False)
    assert wide["text"].count("50.0% (25.0%–75.0%)") == 8


# ESC drives a terminal, and U+202E turns the text after it around.
CONTROLS = "red \x1b[31m and \u202eturned"
ESCAPED = r"red \x1b[31m and \u202eturned"


def test_a_page_shows_control_characters_escaped(tmp_path):
    parts = [
        Table(CONTROLS, [{CONTROLS: CONTROLS}], {CONTROLS: ""}),
        Plot("A plot", plots.lines({CONTROLS: ([1, 2], [3, 4])}, "x", "y"), ""),
        Texts("Replies", [[Passage(CONTROLS, CONTROLS, [(CONTROLS, 0), (CONTROLS, 2.0)])]]),
    ]
    Report("Title", {"Source": "caf\udce9.txt"}, parts, [CONTROLS]).write(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count(ESCAPED) == 8
    assert r"caf\udce9.txt" in page  # A file's name that is not UTF-8
    image = base64.b64decode(re.search(r'base64,([^"]*)', page)[1])
    assert ESCAPED in image.decode()
    ElementTree.fromstring(image)  # A browser shows no image that holds an ESC.


def test_a_sheet_shows_control_characters_escaped(cli, tmp_path):
    for name in ("ours", "theirs"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": CONTROLS, "text": f"{CONTROLS}\r\n{name}"}])
    cli("sheet", "ours.jsonl", "theirs.jsonl")
    with (tmp_path / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["prompt"] == ESCAPED
    assert {row["A"], row["B"]} == {f"{ESCAPED}\nours", f"{ESCAPED}\ntheirs"}
