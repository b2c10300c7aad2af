"""Running the scripts that mmdet ships, which fail at their imports on mmcv-lite."""

import runpy
import sys
import traceback
from importlib import import_module, resources

from detattack.cli import INTERRUPTED, MACHINE_FAILED, UNEXPECTED, exit_status
from detattack.errors import InputError, out_of_memory


def run_stock_tool(name: str) -> None:
    """Run one of mmdet's tools with this process's arguments, and exit with a status of the `detattack` command.

    Our refusals, and a file that is missing, take one line. Any other error keeps its traceback, which leads to
    the line of the user's config or model. The command's advice that a run carries on would be false here.

    Args:
        name: its file in mmdet's `tools/`.
    """

    def work() -> None:
        try:
            import_module("detattack.hooks")
            runpy.run_path(str(resources.files("mmdet") / ".mim" / "tools" / name), run_name="__main__")
        except InputError:
            raise
        except FileNotFoundError as error:
            raise InputError(f"{error.filename}: no such file" if error.filename else str(error)) from error
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except Exception as error:
            traceback.print_exc()
            sys.exit(MACHINE_FAILED if isinstance(error, OSError) or out_of_memory(error) else UNEXPECTED)

    sys.exit(exit_status(work))
