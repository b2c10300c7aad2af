"""The same as `detattack cls`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["cls", *sys.argv[1:]]))
