"""What a run returns: the content of its report.json, which also shows itself, and gives rows and pictures."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image
from yaml.representer import Representer, SafeRepresenter

from detattack.errors import InputError
from detattack.reports import drawing, table
from detattack.reports.flat_rows import class_rows, flat_rows
from detattack.reports.row_files import RowFiles, require_stored
from detattack.reports.terminal import summary

_FIRST_LINES, _LAST_LINES = 25, 10
"""Of a long text form. The warnings stand at its end."""
_FRAME_STYLE = "width: 100%; height: 720px; resize: vertical; border: 1px solid #ccc; background: white"
"""The page has dark text and no background of its own, which a dark theme would make unreadable."""


class Report(dict[str, Any]):
    """A run's report: a dict equal to its parsed report.json. `dict(report)` is the plain one, which prints in full.

    Args:
        content: the parsed file.
        folder: where the file is. By default, where the run wrote it.
    """

    def __init__(self, content: Mapping[str, Any] | Iterable[tuple[str, Any]], folder: Path | None = None) -> None:
        super().__init__(content)
        self.folder = Path(folder or self["settings"]["out"]).resolve()

    def copy(self) -> Report:
        """A shallow copy, of the same folder."""
        return Report(self, self.folder)

    def rows(self, *, by_class: bool = False) -> list[dict[str, Any]]:
        """`results` as flat dicts of scalars with the same keys, for `pandas.DataFrame` or `csv.DictWriter`.

        Nested keys are joined, as in `adversarial_ap50`, and an interval becomes two, as in `asr_low` and `asr_high`.
        `row` is the position in `results`, which `draw` takes.

        Args:
            by_class: give a row for each class of each result, with that class's figures.
        """
        return (class_rows if by_class else flat_rows)(self["results"])

    def draw(
        self,
        image: str | int = 0,
        *,
        row: int | None = None,
        clean: bool = False,
        conf: float | None = None,
        truth: bool = False,
        text: bool = True,
    ) -> Image.Image:
        """One picture with the victim's detections on it, or a chip above the classifier's verdict.

        Args:
            image: its name, or its position in the run.
            row: a position in `results`. By default it is the worst case among the rows whose images were kept.
            clean: draw the original and what was found in it. It is read from the data set, which must still be there.
            conf: the least score of a box that is drawn. By default it is the run's.
            truth: also outline the ground truth, in white.
            text: whether each box carries its class and score.
        """
        files = RowFiles(self, self.folder, row)
        position = files.position(image)
        picture = files.clean_picture(position) if clean else files.attacked_picture(position)
        found = files.predictions(position, "clean" if clean else "adversarial")
        if self["task"] == "classification":
            return drawing.with_verdict(picture, found[0])
        least = self["settings"]["conf"] if conf is None else conf
        sure = [each for each in found if each["score"] >= least]
        return drawing.with_boxes(picture, sure, files.objects(position) if truth else [], files.class_names, text=text)

    def __repr__(self) -> str:
        try:
            lines = summary(self | {"settings": self["settings"] | {"out": self.folder}}).splitlines()
        except LookupError, TypeError:  # the dict is the user's to change
            return super().__repr__()
        if (hidden := len(lines) - _FIRST_LINES - _LAST_LINES) > 1:
            lines[_FIRST_LINES:-_LAST_LINES] = [f"... {hidden} more lines; rows() gives all the results"]
        return "\n".join(lines)

    def _repr_html_(self) -> str | None:
        """For notebooks: the run's page, or its table if the folder no longer holds it. None selects the text form."""
        with suppress(InputError, OSError, UnicodeError, LookupError, TypeError):
            require_stored(self["results"], self.folder)
            page = escape((self.folder / "report.html").read_text(encoding="utf-8"))
            return f'<iframe sandbox="" title="detattack report" style="{_FRAME_STYLE}" srcdoc="{page}"></iframe>'
        with suppress(LookupError, TypeError):
            columns = table.audit_columns(self) if "audit" in self else table.columns(self)
            lines = [_table_line("th", columns), *(_table_line("td", cells) for cells in zip(*columns.values()))]
            remarks = [f"<p>{kind}: {escape(text)}</p>" for kind in ("warning", "note") for text in self[f"{kind}s"]]
            return "\n".join(["<table>", *lines, "</table>", *remarks])
        return None


def _table_line(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


for _representer in (SafeRepresenter, Representer):  # unlike json, PyYAML does not take a subclass for a dict
    _representer.add_representer(Report, SafeRepresenter.represent_dict)
