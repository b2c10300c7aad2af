"""The `detattack` command. Exit status: 0, 1 for `--fail-under`, 2 for bad input, 3 for a failing machine."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any, TextIO

import detattack
from detattack.cli.arguments import parse
from detattack.errors import InputError, out_of_memory
from detattack.options import Options

_FUNCTIONS = {
    "det": "attack_detector",
    "cls": "attack_classifier",
    "eval": "evaluate",
    "demo": "demo",
    "train-cls": "train_classifier",
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _execute(*parse(sys.argv[1:] if arguments is None else arguments))
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        return _fail(f"error: {cause}. Finished work is kept; the same command carries on.", 3)
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        return _fail("error: out of memory; lower --batch or --imgsz, or free memory", 3)
    except KeyboardInterrupt:
        return _fail("interrupted. Finished work is kept; the same command carries on.", 130)


def _fail(message: str, status: int) -> int:
    _say("detattack: " + " ".join(message.splitlines()), sys.stderr)
    return status


def _say(text: str, stream: TextIO | None = None) -> None:
    """Names from users' files stay text: control characters, and what the terminal cannot encode, are escaped."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _execute(command: str, given: dict[str, Any]) -> int:
    if command == "list":
        from detattack.cli.listing import listing

        _say(listing())
        return 0
    options = Options.of(command, given)  # before the slow imports, so that a typing error is answered at once
    os.environ.setdefault("YOLO_VERBOSE", "false")
    report = getattr(detattack, _FUNCTIONS[command])(**given)
    from detattack.runs.table import LABELS, figure, summary

    if command == "train-cls":
        accuracy = figure(report["held_out_accuracy"])
        _say(f"wrote {report['out']} in {report['seconds']:.0f} s; held-out accuracy {accuracy}")
        return 0
    if int(os.environ.get("RANK", 0)):
        return 0
    _say(summary(report))
    if options.fail_under is None:
        return 0
    # A defence is only as good as its worst case, and a figure that could not be computed passes no gate.
    rows = [part for row in report["results"] for part in (row, row.get("unaware")) if part]
    lowest = min(row["adversarial"][report["metric"]] or 0 for row in rows)
    if lowest < options.fail_under:
        return _fail(f"attacked {LABELS[report['metric']]} {lowest:.4f} is under {options.fail_under:g}", 1)
    return 0
