"""The same as `detattack visdrone-to-coco`."""

import sys

from detattack.cli import main

if __name__ == "__main__":
    sys.exit(main(["visdrone-to-coco", *sys.argv[1:]]))
