"""The same as `detattack train-cls`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-cls", *sys.argv[1:]]))
