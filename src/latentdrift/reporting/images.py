"""Encode Matplotlib figures as images."""

import base64
import io
import warnings
from functools import cache
from typing import NamedTuple

lazy import matplotlib as mpl
lazy from matplotlib.figure import Figure

_DPI = 130
_MISSING_GLYPH_WARNING = r"Glyph \d+ .* missing from|Matplotlib currently does not support"


class PngImage(NamedTuple):
    contents: bytes
    has_missing_glyphs: bool


@cache
def encode_png(figure: Figure) -> PngImage:
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True, action="ignore") as glyph_warnings:
        warnings.filterwarnings("always", _MISSING_GLYPH_WARNING)
        figure.savefig(buffer, format="png", dpi=_DPI)
    return PngImage(buffer.getvalue(), bool(glyph_warnings))


def encode_data_url(figure: Figure) -> str:
    """Return a PNG or, for a script that Matplotlib's font lacks, an SVG whose text the browser's fonts render."""
    image = encode_png(figure)
    if not image.has_missing_glyphs:
        return f"data:image/png;base64,{base64.b64encode(image.contents).decode()}"
    for panel in figure.axes:
        for artist in (*panel.lines, *panel.collections):
            artist.set_rasterized(True)  # bounds the file size
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH_WARNING)
        figure.savefig(buffer, format="svg", dpi=_DPI)
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
