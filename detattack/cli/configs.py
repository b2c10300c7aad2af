"""`detattack configs`."""

import shutil
from pathlib import Path

from detattack.errors import refuse_existing

_SHIPPED = Path(__file__).parents[1] / "configs"
"""In a checkout it is a link to the top folder of that name."""


def copy_configs(out: Path) -> str:
    """Copy the papers' presets and the mmdet configs, and return what to tell the user.

    Args:
        out: the folder to make, which must not exist.
    """
    refuse_existing(out)
    shutil.copytree(_SHIPPED, out, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile)
    return f"wrote the papers' presets to {out / 'papers'}, and the mmdet configs to {out / 'mmdet'}"
