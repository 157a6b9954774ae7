"""report.html: one file that needs no network."""

import jinja2
from markupsafe import Markup

from mpsearch.report import text
from mpsearch.report.chart import front_chart
from mpsearch.report.summary import Summary

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("mpsearch.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["text"] = text


def render(summary: Summary) -> str:
    chart = ""
    if summary.trials:
        chart = front_chart(summary).to_html(full_html=False, div_id="front", config={"displayModeBar": False})
    return _templates.get_template("report.html").render(s=summary, chart=Markup(chart))


def render_card(summary: Summary) -> str:
    return _templates.get_template("card.html").render(s=summary)
