"""One self-contained HTML page about a run, or about two side by side."""

from pivotalign_scale.reports.page import write_report

__all__ = ["write_report"]
