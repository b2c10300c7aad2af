"""A hardening's report: that of its audit, with a `hardening` block, one folder up."""

from collections.abc import Sequence
from typing import Any

from detattack.data.text import read_json
from detattack.hardening.course import Course
from detattack.reports import examples, page
from detattack.reports.findings import why_no_gain
from detattack.reports.result import Report
from detattack.reports.stored import load_run
from detattack.runs.folder import RunFolder

AUDIT = "audit"
"""The closing audit's own run folder, inside the hardening's."""
_PLACES = ("folder", "files", "kept_folders")
"""The keys of a report whose values are paths from its folder."""


def write(
    folder: RunFolder, audited: Report, course: Course, checkpoint: str, notes: Sequence[str], seconds: float
) -> Report:
    """Write report.json and report.html, and return the former's content.

    Args:
        folder: the hardening's.
        audited: the audit of the original and the hardened model, in that order.
        course: the finished training.
        checkpoint: the name of the hardened model's file.
        notes: what the reader should know about the training.
        seconds: how long this call has taken.
    """
    report, reason = _one_folder_up(dict(audited)), why_no_gain(audited["audit"], course.settings.eps)
    report["settings"] |= {"out": str(folder.root)}
    report["notes"] = [*notes, *report["notes"]]
    report["seconds"]["total"] = max(seconds, report["seconds"]["total"])
    report["hardening"] = {
        "checkpoint": checkpoint,
        "gained": reason is None,
        "reason": reason,
        "best_epoch": course.best_epoch,
        "epochs": course.history,
        "check": course.check.about,
        "settings": course.record,
    }
    shown = read_json(audited.folder / examples.FILE)
    folder.write_json(examples.FILE, shown)
    folder.write("report.html", page.render(report, shown))
    folder.write_json("report.json", report, indent=1)
    return load_run(folder.root)


def _one_folder_up(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _one_folder_up(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_one_folder_up(part, key) for part in value]
    return f"{AUDIT}/{value}" if key in _PLACES and isinstance(value, str) else value
