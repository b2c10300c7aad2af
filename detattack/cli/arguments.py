"""The command line, built from `Options`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from detattack import __doc__ as description
from detattack import __version__
from detattack.errors import InputError, flag
from detattack.options import help_of, options_of, parse_options
from detattack.parsers import Several, class_pairs, switch

_COMMANDS = {
    "audit": "find each model's breaking point and weak spots, and compare models",
    "harden": "fine-tune a detector against an attack, and audit it before and after",
    "det": "attack a detector and report the mAP drop",
    "cls": "attack a classifier and report the accuracy drop",
    "train-cls": "train a classifier on chips",
    "eval": "score a model on the images that a run saved",
    "report": "make a stored run's page again, with no model",
    "demo": "attack the embedded detector on synthetic scenes",
    "list": "name the attacks, their parts, the defences and the architectures",
    "test-mmdet": "run mmdet's own tools/test.py with its arguments, also on mmcv-lite",
    "train-mmdet": "run mmdet's own tools/train.py with its arguments, also on mmcv-lite",
    "visdrone-to-coco": "convert a VisDrone2019-DET folder to a COCO file, for mmdet's data sets",
    "configs": "copy the papers' presets and the mmdet configs for VisDrone into a new folder",
}
_POSITIONAL = {
    "report": {"run": "the run folder"},
    "visdrone-to-coco": {"folder": "holds images/ and annotations/", "out": "the JSON file to write"},
    "configs": {"out": "the folder to make"},
}
"""The commands that take no options, with their arguments."""
_PRESET = "a YAML file of options, which the command line overrides"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _parser() -> _Parser:
    parser = _Parser(prog="detattack", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, text in _COMMANDS.items():
        sub = commands.add_parser(
            command, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        for name, meaning in _POSITIONAL.get(command, {}).items():
            sub.add_argument(name, help=meaning)
        own = list(options_of(command).values())
        for option in own:
            parse = option.metadata["parse"]
            repeats = isinstance(parse, Several) or parse is class_pairs
            action = "store_true" if parse is switch else "append" if repeats else "store"
            text = help_of(command)[option.name].replace("%", "%%") + (
                f"; or {_PRESET}" if option.name == "config" else ""
            )
            spellings = [flag(option.name), *(["--defense"] if option.name == "defence" else [])]
            sub.add_argument(*spellings, action=action, help=text)
        if own and all(option.name != "config" for option in own):
            sub.add_argument("--config", action="append", help=_PRESET)
    return parser


def _preset(command: str, path: Path) -> dict[str, Any]:
    from detattack.data.text import read_yaml

    given = read_yaml(path)
    try:
        return parse_options(command, given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the typed values of the options that were given for it."""
    given = vars(_parser().parse_args(arguments))
    command = given.pop("command")
    if command in _POSITIONAL:
        return command, given
    presets: dict[str, Any] = {}
    for name in given.pop("config", []):
        if name.lower().endswith((".yaml", ".yml")):
            presets |= _preset(command, Path(name).expanduser())
        else:
            given.setdefault("config", []).append(name)
    return command, presets | parse_options(command, given)
