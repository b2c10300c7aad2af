"""The same as `detattack det`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["det", *sys.argv[1:]]))
