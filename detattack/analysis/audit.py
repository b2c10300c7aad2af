"""What an audit says about each model, from the results of its conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from detattack.analysis import warnings
from detattack.analysis.breaking import BreakingPoint, object_summary, psnr_of
from detattack.analysis.scorer import ObjectTable
from detattack.analysis.worst_case import Analysis
from detattack.core.defences import Defence
from detattack.runs.condition import CORRUPTED, LADDER, LINF, Condition

_CONTROL = "noise"


@dataclass(frozen=True)
class Subject:
    """One model, behind one defence or none, as the audit found it.

    Args:
        name: what the report calls it.
        model: its position among the run's models.
        rungs: its ladder, by rising budget.
        point: its breaking point.
        objects: the objects that it finds on the clean images.
        first_lost: for each of those, the position of the first rung at which it is lost, or `len(rungs)`.
        block: its entry in the report's `audit.models`.
    """

    name: str
    model: int
    rungs: list[Condition]
    point: BreakingPoint
    objects: ObjectTable
    first_lost: np.ndarray
    block: dict[str, Any]

    @property
    def bracket(self) -> list[Condition]:
        """The two rungs round the breaking point, or those at the end of the ladder that it lies beyond."""
        psnr = [entry["psnr"] for entry in self.block["curve"]]
        if self.point.psnr is None:
            return self.rungs[-2:] if self.point.beyond else self.rungs[:2]
        upper = max(sum(value > self.point.psnr for value in psnr), 1)
        return self.rungs[upper - 1 : upper + 1]


def subject_of(
    analysis: Analysis, conditions: Sequence[Condition], model: int, name: str, defence: Defence | None
) -> Subject:
    """Sum up one model's conditions.

    Args:
        analysis: the audit's results.
        conditions: all of the audit's.
        model: the model's position.
        name: the model's name.
        defence: what it stands behind.
    """
    own = [c for c in conditions if c.defence is defence and (c.victims is None or model in c.victims)]
    rungs, scorer = [c for c in own if c.part == LADDER], analysis.scorers[model]
    results = [analysis.result(rung, model) for rung in rungs]
    rms = [rung.budget.eps for rung in rungs if rung.budget]
    psnr, clean = list(map(psnr_of, rms)), results[0].clean
    # A smaller budget's images lie within a larger one, so no rung counts for more than those below it.
    figures = np.minimum.accumulate([result.attacked.figures[scorer.metric] or 0 for result in results])
    samples = np.minimum.accumulate(np.stack([result.attacked.samples for result in results], 1), 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        left = figures / (clean.figures[scorer.metric] or np.nan)
        point = BreakingPoint.of(psnr, left, samples / clean.samples[:, None])
    found = scorer.found_objects(clean, clean)
    kept = np.array(
        [
            np.all([scorer.found_objects(clean, analysis.result(leaf, model).attacked) for leaf in rung.leaves()], 0)
            for rung in rungs
        ]
    )[:, found]
    first_lost, objects = np.logical_and.accumulate(kept).sum(0), scorer.objects(clean)[found]
    overall = object_summary(psnr, first_lost)
    title = f"{name} behind {defence.name}" if defence else name
    block = {
        "name": title,
        "model": name,
        "defence": defence and defence.name,
        f"clean_{scorer.metric}": clean.figures[scorer.metric],
        "clean_interval": clean.figures[f"{scorer.metric}_interval"],
        "breaking_point": point.described(scorer.bootstrap),
        "curve": [
            {
                "rms": rms[i],
                "psnr": psnr[i],
                scorer.metric: float(figures[i]),
                "interval": scorer.bootstrap.interval(samples[:, i], float(figures[i])),
                "objects_kept": overall["kept"][i],
                "folder": str(rung.folder),
            }
            for i, rung in enumerate(rungs)
        ],
        "objects": {
            "all": overall,
            **{
                f"by_{kind}": {
                    key: object_summary(psnr, first_lost[keys == key]) for key in order if (keys == key).any()
                }
                for kind, (keys, order) in objects.groupings().items()
            },
        },
        "linf": _linf_rows(analysis, [c for c in own if c.part == LINF], model),
        "corruptions": _corruptions(analysis, [c for c in own if c.part == CORRUPTED], model),
    }
    block["warnings"] = [f"{title}: {text}" for text in _doubts(analysis, own, block, scorer.metric)]
    block["no_gradient"] = all(warnings.has_no_gradient(analysis, rung) for rung in rungs)
    return Subject(title, model, rungs, point, objects, first_lost, block)


def _linf_rows(analysis: Analysis, conditions: Sequence[Condition], model: int) -> list[dict[str, Any]]:
    metric = analysis.scorers[model].metric
    rows: dict[float, dict[str, Any]] = {}
    for condition in conditions:
        assert condition.budget is not None
        figures = analysis.result(condition, model).attacked.figures
        row = {"eps": condition.budget.eps, "attack": condition.name, metric: figures[metric]}
        rows.setdefault(condition.budget.eps, row | {"interval": figures[f"{metric}_interval"]})
        if condition.name == _CONTROL:
            rows[condition.budget.eps] |= {"noise": figures[metric], "noise_interval": figures[f"{metric}_interval"]}
    return list(rows.values())


def _corruptions(analysis: Analysis, conditions: Sequence[Condition], model: int) -> dict[str, Any]:
    """mPC and rPC (Michaelis et al. 2019). For a detector they are of AP over all IoU thresholds, as published."""
    scorer = analysis.scorers[model]
    published = "ap" if scorer.task == "detection" else scorer.metric
    results = [analysis.result(condition, model) for condition in conditions]
    block: dict[str, Any] = {"severities": sorted({c.severity or 0 for c in conditions}), "metric": published}
    for suffix, key in {"": published, "50": "ap50"}.items() if published == "ap" else {"": published}.items():
        clean, mean = results[0].clean.figures[key], fmean(r.attacked.figures[key] or 0 for r in results)
        block |= {f"mpc{suffix}": mean, f"rpc{suffix}": mean / clean if clean else None}
    block["by_name"] = {
        name: {
            key: fmean(r.attacked.figures[key] or 0 for c, r in zip(conditions, results) if c.name == name)
            for key in dict.fromkeys([published, scorer.metric])
        }
        for name in dict.fromkeys(condition.name for condition in conditions)
    }
    return block


def _doubts(analysis: Analysis, conditions: Sequence[Condition], block: dict[str, Any], metric: str) -> list[str]:
    """The checks for a masked gradient: none at all, noise that does as well, and a larger budget that does less."""
    doubts = warnings.zero_gradients(analysis, [leaf for condition in conditions for leaf in condition.leaves()])
    rows, clean = [row for row in block["linf"] if row["attack"] != _CONTROL], block[f"clean_{metric}"] or 0
    if len(rows) > 1:
        single, doubled = (row[metric] or 0 for row in rows[-2:])
        doubts += warnings.false_safety(clean, doubled, rows[-1]["noise"] or 0, single, doubled)
    return doubts


def comparisons(analysis: Analysis, subjects: Sequence[Subject]) -> list[dict[str, Any]]:
    """The paired difference of breaking points, for each pair of subjects."""
    return [
        {
            "models": [first.name, second.name],
            **first.point.minus(second.point, analysis.scorers[first.model].bootstrap),
        }
        for first, second in combinations(subjects, 2)
    ]
