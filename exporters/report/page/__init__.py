"""The report as one HTML file. It holds sampled inferences, and works out each view from them."""

from .data import PageData, comparison_data
from .html import render_html

__all__ = ["PageData", "comparison_data", "render_html"]
