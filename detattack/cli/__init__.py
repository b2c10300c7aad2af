"""The `detattack` command."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from detattack.cli.arguments import parse
from detattack.errors import GateFailed, InputError, first_line, out_of_memory
from detattack.options import Options

FINISHED, GATE_FAILED, BAD_INPUT, MACHINE_FAILED, UNEXPECTED, INTERRUPTED = 0, 1, 2, 3, 4, 130
"""The exit statuses."""

_CARRY_ON = "Finished work is kept; the same command carries on."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or with the process's own, and return its exit status."""
    return exit_status(lambda: _execute(*parse(sys.argv[1:] if arguments is None else arguments)))


def exit_status(work: Callable[[], object]) -> int:
    """Do `work`, say in one line what went wrong if anything did, and return the exit status."""
    try:
        work()
    except GateFailed as error:
        return _fail(f"the gate failed: {error}", GATE_FAILED)
    except InputError as error:
        return _fail(f"error: {error}", BAD_INPUT)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        return _fail(f"error: {cause}. {_CARRY_ON}", MACHINE_FAILED)
    except KeyboardInterrupt:
        return _fail(f"interrupted. {_CARRY_ON}", INTERRUPTED)
    except Exception as error:
        if out_of_memory(error):
            return _fail(f"error: out of memory. {_CARRY_ON}", MACHINE_FAILED)
        if os.environ.get("DETATTACK_TRACEBACK"):
            traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}: {first_line(error)}"
        return _fail(f"unexpected error: {cause}. Set DETATTACK_TRACEBACK=1 to see more.", UNEXPECTED)
    return FINISHED


def _fail(message: str, status: int) -> int:
    _say("detattack: " + " ".join(message.splitlines()), sys.stderr)
    return status


def _say(text: str, stream: TextIO | None = None) -> None:
    """Names from users' files stay text: control characters, and what the terminal cannot encode, are escaped."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _execute(command: str, given: dict[str, Any]) -> None:
    """The slow imports come last, so that a typing error is answered at once."""
    if command == "list":
        from detattack.cli.listing import listing

        _say(listing())
    elif command == "report":
        from detattack.reports.rebuilding import rebuild_pages

        folder = Path(given["run"]).expanduser()
        report = rebuild_pages(folder)
        _summarise(report | {"settings": {"out": folder}})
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
        _say(f"wrote {report['out']} in {report['seconds']:.0f} s; held-out accuracy {accuracy}")
    elif not int(os.environ.get("RANK", 0)):
        _say(summary(report))
