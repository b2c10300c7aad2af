"""mmdet's own tools/test.py, with the same arguments, on a compiled mmcv or on mmcv-lite."""

from detattack.cli.mmdet_tools import run_stock_tool

if __name__ == "__main__":
    run_stock_tool("test.py")
