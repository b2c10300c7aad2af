"""The `detattack` command."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detattack.cli.arguments import parse
from detattack.cli.configs import copy_configs
from detattack.cli.mmdet_tools import STOCK_TOOLS, run_stock_tool
from detattack.cli.status import exit_status, say
from detattack.errors import GateFailed
from detattack.options import Options


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or with the process's own, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0] in STOCK_TOOLS:
        return run_stock_tool(words[0], words[1:])
    return exit_status(lambda: _execute(*parse(words)))


def _execute(command: str, given: dict[str, Any]) -> None:
    """The slow imports come last, so that a typing error is answered at once."""
    if command == "list":
        from detattack.cli.listing import listing

        say(listing())
    elif command == "report":
        from detattack.reports.rebuilding import rebuild_pages

        folder = Path(given["run"]).expanduser()
        report = rebuild_pages(folder)
        _summarise(report | {"settings": {"out": folder}})
    elif command == "visdrone-to-coco":
        from detattack.cli.converting import visdrone_to_coco

        say(visdrone_to_coco(Path(given["folder"]).expanduser(), Path(given["out"]).expanduser()))
    elif command == "configs":
        say(copy_configs(Path(given["out"]).expanduser()))
    else:
        options = Options(**given)
        options.check_budget()
        os.environ.setdefault("YOLO_VERBOSE", "false")
        from detattack.api import execute

        try:
            _summarise(execute(command, options))
        except GateFailed as error:
            _summarise(error.report or {})
            raise


def _summarise(report: dict[str, Any]) -> None:
    from detattack.reports.table import figure
    from detattack.reports.terminal import summary

    if "held_out_accuracy" in report:
        accuracy = figure(report["held_out_accuracy"])
        say(f"wrote {report['out']} in {report['seconds']:.0f} s; held-out accuracy {accuracy}")
    elif not int(os.environ.get("RANK", 0)):
        say(summary(report))
