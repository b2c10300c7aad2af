"""Exit statuses, and printing."""

import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from detattack.errors import GateFailed, InputError, first_line, out_of_memory

FINISHED, GATE_FAILED, BAD_INPUT, MACHINE_FAILED, UNEXPECTED, INTERRUPTED = 0, 1, 2, 3, 4, 130
"""The exit statuses."""

_CARRY_ON = "Finished work is kept; the same command carries on."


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
    say("detattack: " + " ".join(message.splitlines()), sys.stderr)
    return status


def say(text: str, stream: TextIO | None = None) -> None:
    """Names from users' files stay text: control characters, and what the terminal cannot encode, are escaped."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
