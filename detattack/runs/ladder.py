"""The conditions of an audit: a ladder of RMS budgets for each model, the usual L∞ rows, and the corruptions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from detattack.core.attack import Plan, resolve
from detattack.core.budgets import Budget, Linf, Rms
from detattack.core.corruptions import CORRUPTIONS
from detattack.core.defences import Defence
from detattack.data.text import read_json
from detattack.runs.condition import AWARE, CONTROL, CORRUPTED, LADDER, LINF, UNAWARE, Condition, slug, unique
from detattack.runs.folder import RunFolder
from detattack.runs.ledger import Prediction
from detattack.runs.task import Task
from detattack.settings import USUAL_SEVERITY

LINF_LEVELS = (1, 2, 4, 8)

_RUNGS = (-4, -2, -1, 0, 1, 2, 4)
"""In steps of 3 dB from the pilot's estimate. They are close where the breaking point is, and wide for the objects."""
_PILOT_RUNGS = (-12, *range(-8, 13, 2))
"""In the same steps from one grey level: from 1/64 of a level to 64 levels."""
_PILOT_IMAGES = 6
_CHIPS_PER_PILOT_IMAGE = 8
_CENTRES_FILE = "state/ladder.json"

type Figure = Callable[[int, Sequence[int], list[Prediction], list[Prediction]], float | None]
"""The headline figure of a model on the images at some positions, from their attacked and their clean predictions."""


def rms_at(rung: int) -> float:
    """The budget of a rung, which counts steps of 3 dB from one grey level."""
    return 2 ** (rung / 2) / 255


class AuditPlanner:
    """Plans the audit of a `task`. `figure` scores the pilot that finds each ladder's range.

    `shared` says that other ranks may have just run that pilot.
    """

    def __init__(self, task: Task, figure: Figure, *, shared: bool) -> None:
        self.task, self._figure, self._shared = task, figure, shared
        self._subjects = [(model, defence) for model in task.victims for defence in task.defences or [None]]
        titles = (task.names[model] + (f"_{defence.name}" if defence else "") for model, defence in self._subjects)
        self._folders = [PurePosixPath(name) for name in unique([CORRUPTED, "state", *map(slug, titles)])[2:]]
        self._attacks = {model: self._usable(model) for model in task.victims}

    def _usable(self, model: int) -> list[str]:
        """The ladder's attacks that a model can take. One that only predicts is left with noise."""
        plans = [self._plan(name, Rms(1), None) for name in self.task.ladder]
        if reason := self.task.obstacle(plans[0], [model]):
            self.task.notes.append(f"The audit used noise alone, since {reason}: a real attack would need far less.")
            return [CONTROL]
        for plan in plans:
            self.task.check(plan, [model])
        return [plan.name for plan in plans]

    def conditions(self, folder: RunFolder) -> list[Condition]:
        """All the conditions. The pilot's result is stored in `folder`, so a resumed audit has the same ladders."""
        with folder.turn("pilot"):
            if not (folder.root / _CENTRES_FILE).exists() or not (folder.has_batches() or self._shared):
                centres = [self._pilot(*subject) for subject in self._subjects]
                folder.write(_CENTRES_FILE, json.dumps(centres).encode())
        conditions = []
        for subject, place, centre in zip(self._subjects, self._folders, read_json(folder.root / _CENTRES_FILE)):
            conditions += self._ladder(*subject, [centre + rung for rung in _RUNGS], place)
            conditions += self._linf_rows(*subject, place)
        return conditions + self._corruptions()

    def _plan(self, name: str, budget: Budget, defence: Defence | None, **settings: object) -> Plan:
        attack = resolve(self.task.attacks, name)
        return Plan(name, attack, budget, replace(self.task.settings.attack, **settings), defence)  # type: ignore[arg-type]

    def _worst_case(self, base: Condition, make: Callable[[Condition, Defence | None], Condition]) -> Condition:
        """What `make` gives without a defence; with one, the worst case of its aware and unaware forms."""
        if base.defence is None:
            return make(base, None)
        known = {AWARE: base.defence, UNAWARE: None}
        return replace(base, members={n: make(replace(base, folder=base.folder / n), d) for n, d in known.items()})

    def _base(self, name: str, budget: Budget, model: int, defence: Defence | None, folder: PurePosixPath) -> Condition:
        return Condition(
            name=name,
            budget=budget,
            norm="rms" if isinstance(budget, Rms) else "linf",
            surrogates=(model,),
            victims=(model,),
            defence=defence,
            folder=folder,
            keeps_images=self.task.settings.keep_all,
            part=LADDER if isinstance(budget, Rms) else LINF,
        )

    def _ladder(
        self, model: int, defence: Defence | None, rungs: Sequence[int], place: PurePosixPath, *, pilot: bool = False
    ) -> list[Condition]:
        """Each attack climbs the rungs, and starts on each from its own result on the one below."""
        below: dict[tuple[str, Defence | None], Condition] = {}
        names = self._attacks[model][:1] if pilot else self._attacks[model]

        def rung_of(base: Condition, known: Defence | None, count: int) -> Condition:
            members = {}
            for name in names[:count]:
                assert base.budget is not None
                plan = self._plan(name, base.budget, known, norm="rms", steps=self.task.ladder.get(name))
                start = None if name == CONTROL else below.get((name, known))
                leaf = replace(base, name=name, plan=plan, folder=base.folder / name, starts_from=start)
                members[name] = below[name, known] = replace(leaf, keeps_images=False, keeps_changes=True)
            return replace(base, members=members)

        conditions = []
        for rung in rungs:
            # The later attacks serve the objects' breaking points, for which every second rung is enough.
            count = 1 if (rung - rungs[0]) % 2 else len(names)
            budget = Rms(rms_at(rung))
            base = self._base("worst", budget, model, defence, place / f"rms{budget.eps * 255:.3g}")
            conditions.append(self._worst_case(base, lambda base, known, count=count: rung_of(base, known, count)))  # type: ignore[misc]
        return conditions

    def _linf_rows(self, model: int, defence: Defence | None, place: PurePosixPath) -> list[Condition]:
        """Each row starts afresh, so that it is what a run with the same budget gives."""

        def leaf(base: Condition, known: Defence | None) -> Condition:
            assert base.budget is not None
            return replace(base, plan=self._plan(base.name, base.budget, known))

        conditions = []
        for name in dict.fromkeys([self._attacks[model][0], CONTROL]):
            for levels in LINF_LEVELS:
                base = self._base(name, Linf(levels / 255), model, defence, place / f"{name}_eps{levels}")
                conditions.append(leaf(base, None) if name == CONTROL else self._worst_case(base, leaf))
        return conditions

    def _corruptions(self) -> list[Condition]:
        defences = self.task.defences or [None]
        places = (
            unique(slug(defence.name if defence else "none") for defence in defences) if len(defences) > 1 else [""]
        )
        return [
            Condition(
                name=name,
                plan=self._plan(name, Linf(1.0), None, severity=severity),
                budget=Linf(1.0),
                surrogates=(0,),
                severity=severity,
                defence=defence,
                folder=PurePosixPath(CORRUPTED, place, f"{name}_{severity}"),
                keeps_images=self.task.settings.keep_all,
                part=CORRUPTED,
            )
            for defence, place in zip(defences, places)
            for name in CORRUPTIONS
            for severity in self.task.settings.severities or [USUAL_SEVERITY]
        ]

    def _pilot(self, model: int, defence: Defence | None) -> int:
        """The rung nearest the breaking point of a few images, found by climbing the pilot's rungs."""
        task = self.task
        batches = [task.batch(positions) for positions in self._pilot_positions(model, defence)]
        positions = [position for batch in batches for position in batch.positions]
        clean = [found for batch in batches for found in batch.clean(model, defence)]
        if not positions or not (whole := self._figure(model, positions, clean, clean)):
            return 0
        share, below = 1.0, _PILOT_RUNGS[0] - 2
        for rung, condition in zip(
            _PILOT_RUNGS, self._ladder(model, defence, _PILOT_RUNGS, PurePosixPath(), pilot=True)
        ):
            leaf = next(condition.leaves())
            assert leaf.plan is not None
            found = [
                prediction
                for batch in batches
                for prediction in batch.predict(model, batch.attacked(leaf, {})[0], defence)
            ]
            before, share = share, (self._figure(model, positions, found, clean) or 0) / whole
            if share <= 0.5:
                return round(rung - (rung - below) * (0.5 - share) / (before - share))
            below = rung
        return _PILOT_RUNGS[-1] - _RUNGS[-1]

    def _pilot_positions(self, model: int, defence: Defence | None) -> list[list[int]]:
        """Batches of images from across the data set, on which the model has something to lose."""
        task, chosen = self.task, []
        wanted = _PILOT_IMAGES * (_CHIPS_PER_PILOT_IMAGE if task.batch_length(task.items[0].size) > 16 else 1)
        for position in np.random.default_rng(0).permutation(len(task.items)).tolist():
            clean = task.batch([position]).clean(model, defence)
            chosen += [position] if self._figure(model, [position], clean, clean) else []
            if len(chosen) == wanted:
                break
        return [[chosen[i] for i in batch] for batch in task.batches(chosen)]
