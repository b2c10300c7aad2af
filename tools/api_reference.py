"""Writes docs/api.md from the docstrings. Run it after a change to one; a test fails while the page is out of date."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from detattack.options import Options, help_of, places_of

PAGE = Path(__file__).parents[1] / "docs/api.md"
SECTIONS = {
    "Commands as functions": ("audit harden attack_detector attack_classifier evaluate train_classifier demo load_run"),
    "Results": "Report Report.rows Report.draw Detections Detections.of Detections.rows Detections.confident",
    "Pictures in memory": "Attacker Attacker.__call__ Attacker.detect Attacker.predict Attacker.names",
    "Models": "Model Classifier Preprocessing wrap_predictor wrap_module",
    "Adapters": (
        "Predictor Predictor.predict Detector Detector.candidates Detector.layout Detector.losses Detector.features "
        "Detector.rpn Detector.propose Detector.score_boxes Candidates Layout Layout.place check_detector"
    ),
    "Other frameworks": (
        "hooks.AttackHook hooks.AdversarialTrainingHook trainers.adversarial_trainer maite.AttackAugmentation "
        "maite.wrap_model"
    ),
    "Errors": "InputError GateFailed",
}
"""The public names, after `detattack.`."""

_INTRODUCTION = """# API reference

This page is made from the docstrings by `python tools/api_reference.py`. For examples, see [Python](python.md).
"""
_OPTIONS = """## Options

In Python an option is a keyword, such as `max_det=100`. On the command line it has hyphens, as in `--max-det 100`.
The functions `attack_detector`, `attack_classifier`, `evaluate` and `train_classifier` take the options of `det`,
`cls`, `eval` and `train-cls`. `harden` has [a table of its own](hardening.md#options), since some options mean
something else to it.

| option | meaning | taken by |
|---|---|---|"""
_BLOCK = re.compile(r"^(Args|Attributes|Returns):\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
_COLUMNS = {"Args": "parameter", "Attributes": "attribute"}


def _signature(name: str, described: Any) -> inspect.Signature | None:
    """Without `self` and the annotations. Properties, exceptions and abstract classes have none worth showing."""
    if isinstance(described, property) or inspect.isabstract(described) or name.endswith("Error"):
        return None
    parameters = inspect.signature(described).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _docstring(described: Any, *, takes_options: bool) -> str:
    """As Markdown. The options, with which some docstrings end, stand once at the end of the page."""

    def block(found: re.Match) -> str:
        if found[1] == "Returns":
            return f"Returns: {_cell(found[2])}\n"
        entries = _ENTRY.findall(found[2])
        if found[1] == "Args" and takes_options:
            return "It takes [options](#options) as keywords.\n"
        rows = "".join(f"| `{name}` | {_cell(meaning)} |\n" for name, meaning in entries)
        return f"| {_COLUMNS[found[1]]} | meaning |\n|---|---|\n{rows}"

    own = [described, described.__init__] if inspect.isclass(described) and takes_options else [described]
    return _BLOCK.sub(block, "\n\n".join(inspect.cleandoc(each.__doc__ or "") for each in own)).strip()


def described(name: str) -> tuple[inspect.Signature | None, str]:
    """The signature of the public `name`, and its docstring as Markdown."""
    found = resolve_name(f"detattack.{name}")
    signature = _signature(name, found)
    return signature, _docstring(found, takes_options=signature is not None and "options" in signature.parameters)


def _parts() -> Iterator[str]:
    yield _INTRODUCTION
    for title, names in SECTIONS.items():
        yield f"## {title}\n"
        for name in names.split():
            signature, text = described(name)
            yield f"### `{name}`\n"
            if signature is not None:
                yield f"```text\ndetattack.{name}{signature}\n```\n"
            yield f"{text}\n"
    yield _OPTIONS
    for option in fields(Options):
        meaning = help_of(option.metadata["commands"][0])[option.name]
        yield f"| `{option.name}` | {_cell(meaning)} | {places_of(option)} |"


def reference() -> str:
    """The whole page."""
    return "\n".join(_parts()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
