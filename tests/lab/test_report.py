import json
import sys
from html.parser import HTMLParser
from unittest.mock import Mock

import pytest

from router.lab.errors import LabError
from router.lab.report import (
    Conclusion,
    LabReport,
    Plot,
    Progress,
    ReportOutput,
    Stat,
    Table,
    Text,
    duration,
    percent,
    usd,
)

HOSTILE = "<script>alert(1)</script> [/red] $1 \\nope{ $2 \x1b[2J"


def draw(axes):
    axes.plot([1, 1000], [1, 2], label=HOSTILE.replace("\x1b", ""))
    axes.set_xscale("log")


def report():
    sections = [
        Table(HOSTILE, [HOSTILE, "Cost"], [[HOSTILE, "$1.50"]], note=HOSTILE, highlight=[0]),
        Plot(HOSTILE, draw, HOSTILE),
        Text(HOSTILE, HOSTILE),
        Text("Only on the page", HOSTILE, code=True, html_only=True),
    ]
    stats = [Stat(HOSTILE, HOSTILE, HOSTILE)]
    verdict, data = Conclusion(f"Yes. {HOSTILE}", "good"), {"winner": stats[0]}
    return LabReport("plan", verdict, HOSTILE, HOSTILE, stats, ["careful"], sections, data)


def test_the_page_keeps_text_as_text_and_loads_nothing(tmp_path):
    ReportOutput(out=tmp_path / "report.html").emit(report())
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())

    assert "svg" in tags
    assert tags.index("p") < tags.index("header") and f"Yes. {HOSTILE}" in texts
    assert not {"script", "link", "img", "image", "iframe"} & set(tags)
    assert texts.count(HOSTILE) == 15
    assert HOSTILE.replace("\x1b", "") in texts
    assert "1,000" in texts


def test_the_page_is_written_though_the_reader_of_the_output_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("router.lab.report.output.print_report", Mock(side_effect=BrokenPipeError))
    with pytest.raises(BrokenPipeError):
        ReportOutput(out=tmp_path / "report.html").emit(report())
    assert "Yes. " in (tmp_path / "report.html").read_text()


def test_the_terminal_gets_no_markup_or_escape_codes(capsys):
    ReportOutput().emit(report())
    out, err = capsys.readouterr()
    assert out.startswith("Yes. ")
    assert "[/red]" in out
    assert "\x1b" not in out
    assert "Only on the page" not in out
    assert err == "Warning: careful\n"


def test_json_is_alone_on_standard_output_and_has_a_version(capsys, monkeypatch):
    monkeypatch.setattr("router.lab.report.terminal._LOG_INTERVAL_S", 0)
    with Progress("Working", 4) as progress:
        progress.advance(1, "so far")
    ReportOutput(as_json=True).emit(report())
    out, err = capsys.readouterr()
    assert json.loads(out) == {
        "version": 1,
        "command": "plan",
        "verdict": f"Yes. {HOSTILE}",
        "winner": dict.fromkeys(("label", "value", "detail"), HOSTILE),
        "warnings": ["careful"],
    }
    assert "Working 25% so far" in err


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing/a.html", "no folder"), ("folder.html", "Is a directory"), ("a.json", "--json")],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_run(tmp_path, name, message):
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(LabError, match=message):
        ReportOutput(out=tmp_path / name)


def test_checking_the_page_changes_no_file(tmp_path):
    (tmp_path / "old.html").write_text("old")
    ReportOutput(out=tmp_path / "old.html")
    ReportOutput(out=tmp_path / "new.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_with_no_matplotlib_the_page_lacks_only_its_plots_and_says_so_first(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    output = ReportOutput(out=tmp_path / "report.html")
    before_the_run = capsys.readouterr().err
    assert ".venv/bin/pip install matplotlib" in before_the_run and "[lab]" in before_the_run
    output.emit(report())
    page = (tmp_path / "report.html").read_text()
    assert "$1.50" in page and "plots were left out" in page and "<svg" not in page


def test_figures_are_written_for_reading():
    assert list(map(duration, (None, 0.00214, 0.25, 0.9999, 75))) == [
        "-",
        "2.1 ms",
        "250 ms",
        "1.00 s",
        "75.0 s",
    ]
    assert list(map(percent, (0.99996, 1, 0.5))) == ["99.9%", "100.0%", "50.0%"]
    assert [percent(met / 96, target=0.99) for met in (95, 95.04)] == ["98.9%", "99.0%"]
    assert list(map(usd, (0, 0.000123456, 0.237, -12.5, 5971.4))) == [
        "$0",
        "$0.000123",
        "$0.237",
        "-$12.50",
        "$5,971",
    ]
