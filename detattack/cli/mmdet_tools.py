"""Running the scripts that mmdet ships, which fail at their imports on mmcv-lite."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, resources

from detattack.cli.status import INTERRUPTED, MACHINE_FAILED, UNEXPECTED, exit_status
from detattack.errors import InputError, out_of_memory

STOCK_TOOLS = {"test-mmdet": "test.py", "train-mmdet": "train.py"}
"""Our commands, with their files in mmdet's `tools/`."""


def run_stock_tool(command: str, arguments: Sequence[str]) -> int:
    """Run one of mmdet's tools, and end with a status of the `detattack` command.

    Our refusals, and a file that is missing, take one line. Any other error keeps its traceback, which leads to
    the line of the user's config or model. The command's advice that a run carries on would be false here.

    Args:
        command: a key of `STOCK_TOOLS`.
        arguments: the tool's own.
    """

    def work() -> None:
        try:
            import_module("detattack.hooks")
            runpy.run_path(str(resources.files("mmdet") / ".mim" / "tools" / STOCK_TOOLS[command]), run_name="__main__")
        except InputError:
            raise
        except FileNotFoundError as error:
            raise InputError(f"{error.filename}: no such file" if error.filename else str(error)) from error
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except Exception as error:
            traceback.print_exc()
            sys.exit(MACHINE_FAILED if isinstance(error, OSError) or out_of_memory(error) else UNEXPECTED)

    own, sys.argv = sys.argv, [command, *arguments]
    try:
        return exit_status(work)
    finally:
        sys.argv = own
