"""The same as `detattack eval`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
