import sys

from detattack.cli import main

sys.exit(main())
