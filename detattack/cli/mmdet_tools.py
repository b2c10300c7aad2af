"""Running the scripts that mmdet ships, which fail at their imports on mmcv-lite."""

import runpy
import sys
from importlib import import_module, resources

from detattack.cli import exit_status


def run_stock_tool(name: str) -> None:
    """Run mmdet's tool `name` with this process's arguments, and exit as the `detattack` command would."""

    def work() -> None:
        import_module("detattack.hooks")
        runpy.run_path(str(resources.files("mmdet") / ".mim" / "tools" / name), run_name="__main__")

    sys.exit(exit_status(work))
