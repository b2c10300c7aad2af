"""The command line, built from `Options`."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import detattack
from detattack.errors import InputError
from detattack.options import Options, Several, flag, switch

_COMMANDS = {
    "det": "attack a detector and report the mAP drop",
    "cls": "attack a classifier and report the accuracy drop",
    "train-cls": "train a classifier on chips",
    "eval": "score a model on the images that a run saved",
    "demo": "attack the embedded detector on synthetic scenes",
    "list": "name the attacks, their parts, the defences and the architectures",
}
_PRESET = "a YAML file of options, which the command line overrides"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _parser() -> _Parser:
    parser = _Parser(prog="detattack", description=detattack.__doc__)
    parser.add_argument("--version", action="version", version=detattack.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, text in _COMMANDS.items():
        sub = commands.add_parser(
            command, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        own = [option for option in fields(Options) if command in option.metadata["commands"]]
        for option in own:
            parse = option.metadata["parse"]
            action = "store_true" if parse is switch else "append" if isinstance(parse, Several) else "store"
            text = option.metadata["help"].replace("%", "%%") + (f"; or {_PRESET}" if option.name == "config" else "")
            spellings = [flag(option.name), *(["--defense"] if option.name == "defence" else [])]
            sub.add_argument(*spellings, action=action, help=text)
        if own and all(option.name != "config" for option in own):
            sub.add_argument("--config", action="append", help=_PRESET)
    return parser


def _preset(command: str, path: Path) -> dict[str, Any]:
    from detattack.data.text import read_yaml

    given = {key.replace("-", "_").replace("defense", "defence"): value for key, value in read_yaml(path).items()}
    try:
        Options.of(command, given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return given


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and its options as text."""
    given = vars(_parser().parse_args(arguments))
    command = given.pop("command")
    presets: dict[str, Any] = {}
    for name in given.pop("config", []):
        if name.lower().endswith((".yaml", ".yml")):
            presets |= _preset(command, Path(name).expanduser())
        else:
            given.setdefault("config", []).append(name)
    return command, presets | given
