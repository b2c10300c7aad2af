"""Opening a stored run. No model is loaded, and the data need not be there."""

from pathlib import Path

from detattack.data.text import read_json
from detattack.errors import InputError
from detattack.reports.result import Report
from detattack.runs.folder import FORMAT


def load_run(folder: str | Path) -> Report:
    """The report of a finished run, as the call that made it returned it. Nothing in the folder is changed.

    Args:
        folder: the run folder, or one of its conditions' folders.
    """
    folder = Path(folder).expanduser()
    if not (path := folder / "report.json").exists():
        if (folder / "state" / "run.json").exists():
            raise InputError(f"{folder}: the run is not finished; the command that started it carries on")
        raise InputError(f"{folder}: {'holds no run' if folder.exists() else 'no such folder'}")
    report = read_json(path)
    if not isinstance(report, dict) or not isinstance(report.get("format"), int):
        raise InputError(f"{path}: is not a run's report")
    if report["format"] > FORMAT:
        raise InputError(f"{path}: has format {report['format']}, which needs a newer detattack")
    if not report.get("results"):
        raise InputError(f"{path}: is not a run's report: it has no results")
    return Report(report, folder)
