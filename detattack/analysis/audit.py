"""What an audit says about each model, from the results of its conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean
from typing import Any

import numpy as np

from detattack.analysis import warnings
from detattack.analysis.breaking import BreakingPoint, object_summary, psnr_of
from detattack.analysis.scorer import ObjectTable, Scorer
from detattack.analysis.worst_case import Analysis
from detattack.core.defences import Defence
from detattack.runs.condition import CONTROL, CORRUPTED, LADDER, LINF, Condition

type Figures = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """The little that an audit keeps of one result, so that its memory does not grow with the conditions.

    Args:
        figures: the report's `adversarial` block.
        samples: the headline figure on each resample.
        kept: on a rung, for each labelled object, whether it was found under every attack.
    """

    figures: Figures
    samples: np.ndarray
    kept: np.ndarray

    @classmethod
    def of(cls, analysis: Analysis, condition: Condition, model: int) -> Reading:
        """From the `analysis` of a `condition` on the `model` at a position."""
        result, scorer = analysis.result(condition, model), analysis.scorers[model]
        leaves = condition.leaves() if condition.part == LADDER else ()
        found = [scorer.found_objects(result.clean, analysis.result(leaf, model).attacked) for leaf in leaves]
        return cls(result.attacked.figures, result.attacked.samples, np.all(found, 0))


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
    analysis: Analysis, readings: Mapping[Condition, Reading], model: int, name: str, defence: Defence | None
) -> Subject:
    """Sum up one model's conditions.

    Args:
        analysis: the audit's results.
        readings: of all the model's conditions.
        model: the model's position.
        name: the model's name.
        defence: what it stands behind.
    """
    own = [condition for condition in readings if condition.defence is defence]
    rungs, scorer = [c for c in own if c.part == LADDER], analysis.scorers[model]
    rms = [rung.budget.eps for rung in rungs if rung.budget]
    psnr, clean = list(map(psnr_of, rms)), analysis.clean(rungs[0], model)
    # A smaller budget's images lie within a larger one, so no rung counts for more than those below it.
    figures = np.minimum.accumulate([readings[rung].figures[scorer.metric] or 0 for rung in rungs])
    samples = np.minimum.accumulate(np.stack([readings[rung].samples for rung in rungs], 1), 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        left = figures / (clean.figures[scorer.metric] or np.nan)
        point = BreakingPoint.of(psnr, left, samples / clean.samples[:, None])
    found = scorer.found_objects(clean, clean)
    kept = np.array([readings[rung].kept for rung in rungs])[:, found]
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
        "linf": _linf_rows({c: readings[c].figures for c in own if c.part == LINF}, scorer.metric),
        "corruptions": _corruptions(
            {c: readings[c].figures for c in own if c.part == CORRUPTED}, clean.figures, scorer
        ),
    }
    block["warnings"] = [f"{title}: {text}" for text in _doubts(analysis, own, block, scorer.metric)]
    for smaller, row in pairwise(block["linf"]):  # as on the ladder, but only now that the doubts have seen any rise
        if (smaller[scorer.metric] or 0) < (row[scorer.metric] or 0):
            row.update({key: smaller[key] for key in (scorer.metric, "interval")})
    block["no_gradient"] = all(warnings.has_no_gradient(analysis, rung) for rung in rungs)
    return Subject(title, model, rungs, point, objects, first_lost, block)


def _linf_rows(results: Mapping[Condition, Figures], metric: str) -> list[dict[str, Any]]:
    rows: dict[float, dict[str, Any]] = {}
    for condition, figures in results.items():
        assert condition.budget is not None
        row = {"eps": condition.budget.eps, "attack": condition.name, metric: figures[metric]}
        rows.setdefault(condition.budget.eps, row | {"interval": figures[f"{metric}_interval"]})
        if condition.name == CONTROL:
            rows[condition.budget.eps] |= {"noise": figures[metric], "noise_interval": figures[f"{metric}_interval"]}
    return list(rows.values())


def _corruptions(results: Mapping[Condition, Figures], clean: Figures, scorer: Scorer) -> dict[str, Any]:
    """mPC and rPC (Michaelis et al. 2019). For a detector they are of AP over all IoU thresholds, as published."""
    published = "ap" if scorer.task == "detection" else scorer.metric
    block: dict[str, Any] = {"severities": sorted({c.severity or 0 for c in results}), "metric": published}
    for suffix, key in {"": published, "50": "ap50"}.items() if published == "ap" else {"": published}.items():
        mean = fmean(figures[key] or 0 for figures in results.values())
        block |= {f"mpc{suffix}": mean, f"rpc{suffix}": mean / clean[key] if clean[key] else None}
    block["by_name"] = {
        name: {
            key: fmean(figures[key] or 0 for condition, figures in results.items() if condition.name == name)
            for key in dict.fromkeys([published, scorer.metric])
        }
        for name in dict.fromkeys(condition.name for condition in results)
    }
    return block


def _doubts(analysis: Analysis, conditions: Sequence[Condition], block: dict[str, Any], metric: str) -> list[str]:
    """The checks for a masked gradient: none at all, noise that does as well, and a larger budget that does less."""
    doubts = warnings.zero_gradients(analysis, [leaf for condition in conditions for leaf in condition.leaves()])
    rows, clean = [row for row in block["linf"] if row["attack"] != CONTROL], block[f"clean_{metric}"] or 0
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
