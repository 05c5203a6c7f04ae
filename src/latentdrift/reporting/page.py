"""Render the self-contained `report.html`."""

from functools import cache
from importlib.resources import files
from numbers import Integral, Real
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from latentdrift.reporting.chart_encoding import encode_charts
from latentdrift.reporting.charts import Chart
from latentdrift.reporting.images import encode_data_url
from latentdrift.reporting.result import Result


def render_report(result: Result, command: str, settings: str) -> str:
    """Return the page for `result`, with the `command` line and the YAML text `settings` that produced it."""
    figures = [section.figure for section in result.sections]
    charts = {index: figure for index, figure in enumerate(figures) if isinstance(figure, Chart)}
    encoded_charts = dict(zip(charts, encode_charts(list(charts.values())), strict=True))
    template = _get_environment().get_template("report.html.j2")
    return template.render(title=result.title, result=result, charts=encoded_charts, command=command, settings=settings)


def render_chart(title: str, chart: Chart) -> str:
    """Return a page that holds only `chart`."""
    return _get_environment().get_template("base.html.j2").render(title=title, charts=encode_charts([chart]))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=format_number, data_url=encode_data_url)
    environment.globals.update(read_asset=lambda name: Markup(_read_asset(name)))
    return environment


def _read_asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def format_number(value: Any) -> str:
    """Format a number with four significant digits, or as an integer if it is one or is large."""
    if pd.isna(value):
        return "–"
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, Integral) or 1e4 <= abs(float(value)) < 1e9 else f"{value:.4g}"
