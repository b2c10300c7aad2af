"""`detattack report`: a stored run's pages, made again from its files."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from detattack.core.pixels import Picture
from detattack.data.images import read_picture
from detattack.data.text import read_json
from detattack.errors import InputError
from detattack.reports import examples, page
from detattack.reports.stored import load_run
from detattack.runs.folder import write_atomically
from detattack.runs.ledger import image_path


def rebuild_pages(folder: Path) -> dict[str, Any]:
    """Write report.html again, in `folder` and in each of its conditions' folders, and return the top report."""
    top = load_run(folder)
    for place in sorted({path.parent for path in folder.rglob("report.json")}):
        report, path = load_run(place), place / "report.html"
        try:
            stored = place / examples.FILE
            shown = read_json(stored) if stored.exists() else _from_results(place, report)
            content = page.render(report, shown)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise InputError(f"{place}: the report or a file beside it is damaged ({error!r})") from error
        earlier = path.with_suffix(".earlier.html")
        if path.exists() and not earlier.exists() and any(len(example["panels"]) == 1 for example in shown):
            path.rename(earlier)  # it holds clean pictures that are nowhere else
        write_atomically(path, [content], place / ".report.html.part")
    return top


def _from_results(place: Path, report: dict[str, Any]) -> list[dict[str, Any]]:
    """The examples of a folder that does not store them, as the first release's do not."""
    row = report["results"][0]
    own = PurePosixPath(row["folder"])
    depth = len(own.parts) if place.parts[len(place.parts) - len(own.parts) :] == own.parts else 0
    root = place.parents[depth - 1] if depth and not (place / own).is_dir() else place
    per_image = read_json(root / own / "per_image.json")
    fates = [record["victims"][row["victim"]] for record in per_image]
    if report["task"] == "detection":
        before, after = [f["kept"] + f["mislabelled"] + f["vanished"] for f in fates], [f["kept"] for f in fates]
    else:
        before, after = [f["success"] is not None for f in fates], [f["success"] is False for f in fates]
    labels = read_json(path) if (path := root / "ground_truth.json").exists() else {"images": [], "categories": []}
    captions = examples.Captions({c["id"]: c["name"] for c in labels["categories"]}, report["settings"].get("conf"))
    sides: list[dict[Any, list]] = [defaultdict(list), defaultdict(list)]
    for side, name in zip(sides, ("clean.json", "adversarial.json")):
        for result in read_json(root / own / name):
            side[result["image_id"]].append(result)
    shown = []
    for title, i in examples.choose(before, after):
        name = per_image[i]["name"]
        listed = labels["images"][i] if labels["images"] else {"id": name}
        described = [captions.of(side[listed["id"]]) for side in sides]
        shown.append(examples.example(title, name, _original(root, listed), root / image_path(own, name), described))
    return shown


def _original(root: Path, listed: dict[str, Any]) -> Picture | None:
    with suppress(InputError, KeyError):
        return read_picture(root / listed["file_name"])
    return None
