"""What the command prints."""

from typing import Any

from detattack.reports.findings import findings
from detattack.reports.table import as_text, audit_columns, columns


def summary(report: dict[str, Any]) -> str:
    """The table, an audit's findings, the notes and warnings, and where the page is."""
    lines = [*as_text(audit_columns(report)), *findings(report)] if "audit" in report else as_text(columns(report))
    remarks = [f"note: {note}" for note in report["notes"]] + [f"warning: {warning}" for warning in report["warnings"]]
    seconds = report["seconds"]
    closing = f"{report['images']} images in {seconds['total']:.1f} s ({seconds['attack']:.1f} s attacking)"
    return "\n".join([*lines, *remarks, f"{closing}; see {report['settings']['out']}/report.html"])
