"""The same as `detattack test-mmdet`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["test-mmdet", *sys.argv[1:]]))
