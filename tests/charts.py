"""Reading the data and the rendered text of a chart."""

from xml.etree import ElementTree

import polars as pl
import vl_convert


def get_tables(chart, field):
    """Return the chart's embedded tables that have this field."""
    tables = chart.to_dict()["datasets"].values()
    return [pl.DataFrame(rows) for rows in tables if rows and field in rows[0]]


def render_labels(chart):
    """Return the text elements of the rendered SVG."""
    svg = ElementTree.fromstring(vl_convert.vegalite_to_svg(chart.to_json()))
    elements = svg.iter("{http://www.w3.org/2000/svg}text")
    return ["".join(element.itertext()).replace("\u2060", "") for element in elements]
