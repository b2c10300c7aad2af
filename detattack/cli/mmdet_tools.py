"""Running the scripts that mmdet ships, which fail at their imports on mmcv-lite."""

import runpy
import sys
from importlib import import_module, resources

from detattack.errors import InputError


def run_stock_tool(name: str) -> None:
    try:
        import_module("detattack.hooks")
        runpy.run_path(str(resources.files("mmdet") / ".mim" / "tools" / name), run_name="__main__")
    except InputError as error:
        print(f"detattack: error: {error}", file=sys.stderr)
        sys.exit(2)
