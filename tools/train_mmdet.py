"""The same as `detattack train-mmdet`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-mmdet", *sys.argv[1:]]))
