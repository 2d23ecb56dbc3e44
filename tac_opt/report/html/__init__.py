"""The report of `--html`: one page that needs no network."""

from tac_opt.report.html.page import render_html

__all__ = ["render_html"]
