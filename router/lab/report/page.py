"""A report as one HTML file, with no script and nothing loaded from outside."""

from html import escape
from importlib import resources

from router.lab.report.parts import LabReport, Plot, Section, Stat, Table
from router.lab.report.plots import render_svg

_NO_PLOTS = "The plots were left out, as matplotlib was not installed."


def render_html(report: LabReport, *, with_plots: bool) -> str:
    css = resources.files("router.lab.report").joinpath("page.css").read_text(encoding="utf-8")
    warnings = "".join(f'<p class="warning">{escape(text)}</p>' for text in report.warnings)
    sections = [it for it in report.sections if with_plots or not isinstance(it, Plot)]
    left_out = "" if len(sections) == len(report.sections) else _NO_PLOTS
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="content-security-policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(report.title)}</title>
<style>{css}</style>
<p class="verdict {report.verdict.tone}">{escape(report.verdict.text)}</p>
<header>
<p class="command">latency-router {escape(report.command)}</p>
<h1>{escape(report.title)}</h1>
<p>{escape(report.subtitle)}</p>
</header>
{warnings}
<div class="stats">{"".join(map(_stat, report.stats))}</div>
<main>{"".join(map(_section, sections))}</main>
{_note(left_out)}
</html>
"""


def _stat(stat: Stat) -> str:
    return (
        f'<div class="stat"><span>{escape(stat.label)}</span>'
        f"<strong>{escape(stat.value)}</strong><span>{escape(stat.detail)}</span></div>"
    )


def _section(section: Section) -> str:
    if isinstance(section, Plot):
        body = render_svg(section) + _note(section.note)
    elif isinstance(section, Table):
        body = _table(section) + _note(section.note)
    elif section.code:
        body = f"<pre>{escape(section.body)}</pre>"
    else:
        body = f'<p class="prose">{escape(section.body)}</p>'
    half = ' class="half"' if isinstance(section, Plot) and not section.wide else ""
    return f"<section{half}><h2>{escape(section.title)}</h2>{body}</section>\n"


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>' if text else ""


def _table(table: Table) -> str:
    aligns = [' class="number"' if table.is_numeric(i) else "" for i in range(len(table.columns))]
    lines = []
    for index, row in enumerate([table.columns, *table.rows], start=-1):
        tag = "th" if index < 0 else "td"
        cells = (
            f"<{tag}{align}>{escape(cell)}</{tag}>" for align, cell in zip(aligns, row, strict=True)
        )
        picked = ' class="picked"' if index in table.highlight else ""
        lines.append(f"<tr{picked}>{''.join(cells)}</tr>\n")
    return f"<table>{''.join(lines)}</table>"
