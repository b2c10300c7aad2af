"""Each condition's result on each victim. For a condition with members, it is the worst that any of them achieved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf

from detattack.analysis.scorer import Scored, Scorer, Success
from detattack.runs.condition import Condition
from detattack.runs.ledger import Ledger, Prediction, Record, attacked_key, clean_key

MIXTURE = "mixture"
"""The candidate that takes each image from the member that does the most harm to it."""


@dataclass(frozen=True)
class Result:
    """One condition on one victim.

    Args:
        clean: the victim on the clean images.
        attacked: the victim on the attacked ones.
        success: the attack's success rates.
        records: each image's notes.
        sources: for each image, the leaf that made it.
        candidates: for a worst case, by name: its members' results and their mixture.
        chosen: the name of the candidate that it is.
    """

    clean: Scored
    attacked: Scored
    success: Success
    records: list[Record]
    sources: list[Condition]
    candidates: Mapping[str, Result] = field(default_factory=dict)
    chosen: str | None = None


class Analysis:
    """Scores the predictions in a finished run's `ledger`, each set once. `scorers` are by the victims' positions."""

    def __init__(self, ledger: Ledger, scorers: Mapping[int, Scorer]) -> None:
        self.ledger, self.scorers = ledger, scorers
        self._clean: dict[str, Scored] = {}
        self._results: dict[tuple[Condition, int], Result] = {}

    def result(self, condition: Condition, victim: int) -> Result:
        """The condition's result on the victim at a position among the run's models."""
        if (condition, victim) not in self._results:
            if condition.members:
                result = self._worst_case(condition, victim)
            else:
                found, records = self.ledger.found(attacked_key(condition, victim)), self.ledger.records_of(condition)
                result = self._scored(condition, victim, found, records, [condition] * len(found))
            self._results[condition, victim] = result
        return self._results[condition, victim]

    def clean(self, condition: Condition, victim: int) -> Scored:
        """The victim on the clean images, behind the condition's defence."""
        if (key := clean_key(condition, victim)) not in self._clean:
            unattacked = self.ledger.found(key)
            self._clean[key] = self.scorers[victim].score(unattacked, unattacked)
        return self._clean[key]

    def forget(self) -> None:
        """Free the attacked results, which a run of many conditions need not hold all at once."""
        self._results.clear()

    def _scored(
        self,
        condition: Condition,
        victim: int,
        found: list[Prediction],
        records: list[Record],
        sources: list[Condition],
    ) -> Result:
        scorer, clean = self.scorers[victim], self.clean(condition, victim)
        attacked = scorer.score(found, clean.predictions)
        return Result(clean, attacked, scorer.success(condition, clean, attacked, records), records, sources)

    def _worst_case(self, condition: Condition, victim: int) -> Result:
        scorer = self.scorers[victim]
        members = {name: self.result(member, victim) for name, member in condition.members.items()}
        if len(members) == 1:
            ((name, only),) = members.items()
            return replace(only, candidates=members, chosen=name)
        clean = next(iter(members.values())).clean.predictions

        def worst_for(image: int) -> Result:
            return min(
                members.values(),
                key=lambda member: scorer.survival(condition, image, member.attacked.predictions[image], clean[image]),
            )

        picks = [worst_for(image) for image in range(len(clean))]
        found = [pick.attacked.predictions[image] for image, pick in enumerate(picks)]
        records = [pick.records[image] for image, pick in enumerate(picks)]
        sources = [pick.sources[image] for image, pick in enumerate(picks)]
        # AP is no sum over images, so a single member can still be worse than the mixture.
        candidates = {MIXTURE: self._scored(condition, victim, found, records, sources), **members}

        def resistance(name: str) -> tuple[float, float]:
            figure = candidates[name].attacked.figures[scorer.metric]
            return inf if figure is None else figure, -(candidates[name].success.figures["asr"] or 0)

        worst = candidates[chosen := min(candidates, key=resistance)]
        success = scorer.success(condition, worst.clean, worst.attacked, worst.records)
        return Result(worst.clean, worst.attacked, success, worst.records, worst.sources, candidates, chosen)
