"""A run as one HTML file that needs no server, no script and no network."""

from metrana.report.document import report_of

__all__ = ["report_of"]
