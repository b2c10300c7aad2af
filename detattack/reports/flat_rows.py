"""A report's `results` as flat rows of scalars, for data frames and CSV files."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

type Row = dict[str, Any]

_TABLES = ("per_class", "asr_per_class", "confusion", "detections_by_confidence")
"""Blocks with an entry for each class or threshold, which would swamp a row."""
_CONDITION = ("attack", "eps", "norm", "severity", "steps", "target", "defence", "surrogates", "victim")
_SIDES = ("clean", "adversarial")
_INTERVAL = "interval"


def flat_rows(results: Sequence[Row]) -> list[Row]:
    """One row for each of the `results`."""
    return _flattened([{"row": position, **result} for position, result in enumerate(results)])


def class_rows(results: Sequence[Row]) -> list[Row]:
    """One row for each class of each of the `results`."""
    return _flattened(
        [
            {
                "row": position,
                **{key: result[key] for key in _CONDITION if key in result},
                "class": name,
                **{side: result[side]["per_class"].get(name, {}) for side in _SIDES},
                "asr": result["asr_per_class"].get(name),
            }
            for position, result in enumerate(results)
            for name in result["clean"]["per_class"] | result["asr_per_class"]
        ]
    )


def _flattened(nested: Sequence[Row]) -> list[Row]:
    rows = [dict(_scalars(row)) for row in nested]
    blank = {key: None for row in rows for key in row}
    return [blank | row for row in rows]


def _scalars(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        name = prefix + key
        if key in _TABLES:
            continue
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{name}_")
        elif key.endswith(_INTERVAL):
            yield from zip((name.removesuffix(_INTERVAL) + end for end in ("low", "high")), value or (None, None))
        elif isinstance(value, list):
            yield name, ("+" if key == "surrogates" else " ").join(map(str, value))
        else:
            yield name, value
