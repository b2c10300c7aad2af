"""report.html: one file, with its pictures and charts inside it."""

from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2

from detattack.reports import charts, findings, table
from detattack.reports.examples import HUE_STEP
from detattack.runs.condition import budget_text

_FILE_SETTINGS = ("model", "victim", "config", "model_code", "data", "image_root", "images", "fit_data", "masks")


def _settings(settings: dict[str, Any]) -> dict[str, str]:
    """The page is made to be passed on, so it names files without their folders."""

    def text(name: str, value: Any) -> str:
        if name in ("eps", "step_size") and settings.get("norm") != "l2":
            return f"{value * 255:.3g}/255"
        is_path = name in _FILE_SETTINGS and isinstance(value, str)
        return (
            PureWindowsPath(value).name or value
            if is_path
            else f"{value:.4g}"
            if isinstance(value, float)
            else str(value)
        )

    return {
        name: ", ".join(text(name, part) for part in (value if isinstance(value, list) else [value]))
        for name, value in settings.items()
        if value not in (None, []) and value is not False and name not in ("quiet", "out")
    }


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": table.figure,
        "with_interval": table.with_interval,
        "budget": budget_text,
        "title_of": findings.row_title,
    }
    return environment


def render(report: dict[str, Any], shown: list[dict[str, Any]]) -> bytes:
    """The page of a `report`, with the examples `shown`."""
    rows, metric = report["results"], report["metric"]
    headline = rows[report.get("headline", 0)]
    defences = list(dict.fromkeys(row["defence"] for row in rows if row["defence"]))
    boxed = (name for example in shown for *_, boxes in example["panels"] for _, name in boxes)
    if "audit" in report:
        models = report["audit"]["models"]
        own = {"models": models, "columns": table.audit_columns(report), "charts": charts.audit_charts(models, metric)}
    else:
        own = {
            "headline": headline,
            "drop": table.drop(headline, metric),
            "columns": table.columns(report),
            "charts": charts.run_charts(rows, headline, metric),
            "grids": charts.heat_maps(rows, headline, metric),
        }
    page = (
        _templates()
        .get_template("audit.html.jinja" if "audit" in report else "run.html.jinja")
        .render(
            report=report,
            metric=metric,
            label=table.LABELS[metric],
            findings=findings.findings(report),
            threat_model=findings.threat_model(report),
            settings=_settings(report["settings"] | {"defence": defences}),
            hues={name: round(position * HUE_STEP) for position, name in enumerate(dict.fromkeys(boxed))},
            examples=shown,
            **own,
        )
    )
    return page.encode(errors="backslashreplace")
