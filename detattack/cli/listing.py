"""`detattack list`."""

import textwrap
from collections.abc import Iterable

from detattack.classification.attacks import ATTACKS as CLASSIFIER_ATTACKS
from detattack.classification.zoo import ARCHITECTURES
from detattack.core.defences import DEFENCES
from detattack.core.recipes import PARTS
from detattack.detection.attacks import ATTACKS as DETECTOR_ATTACKS


def _names(title: str, names: Iterable[str]) -> str:
    return f"{title}\n" + textwrap.fill(
        ", ".join(names), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )


def listing() -> str:
    """The text that names the attacks, their parts, the defences and the architectures."""
    sections = []
    for title, table in (
        ("Detector attacks (det)", DETECTOR_ATTACKS),
        ("Classifier attacks (cls)", CLASSIFIER_ATTACKS),
    ):
        summaries = {"auto": "several attacks, and each image's worst case"}
        summaries |= {name: attack.summary for name, attack in table.items()}
        sections.append("\n".join([title, *(f"  {name:21}{summary}" for name, summary in summaries.items())]))
    sections.append(_names("Parts, as in vanishing+dim or bsr+tim+dim", PARTS))
    sections.append(_names("Defences (--defence)", DEFENCES))
    sections.append(_names("Architectures (train-cls --arch)", ARCHITECTURES))
    return "\n\n".join(sections)
