"""Scoring a checkpoint after each epoch, clean and attacked."""

from pathlib import Path

from detattack.analysis.detection import DetectionScorer
from detattack.core.attack import Plan
from detattack.detection.attacks import ATTACKS, DEFAULT, USUAL_EPS
from detattack.hardening.images import Images
from detattack.settings import AttackSettings, HardeningSettings, Scoring

_STEPS = 3
"""Beyond those of the training, so that a model which has only learnt to dodge these is found out."""


class Check:
    """Scores checkpoints as a run does: from their files, and on the original 8-bit images.

    Args:
        settings: of the hardening.
        images: it reads those that choose the epoch.

    Attributes:
        about: the attack, its steps and the number of images, for the report.
    """

    def __init__(self, settings: HardeningSettings, images: Images) -> None:
        self._val, self._positions = images.val, images.checked
        attack, own = ATTACKS[DEFAULT], AttackSettings(steps=(settings.steps or 0) + _STEPS, seed=settings.seed)
        self._plan = Plan(DEFAULT, attack, attack.budget("linf", settings.eps, USUAL_EPS), own)
        self._scorer = DetectionScorer(
            self._val.data, self._val.detectors[0].names, self._val.class_groups(0), Scoring()
        )
        self.about = {"attack": DEFAULT, "steps": own.steps, "images": len(self._positions)}

    def __call__(self, checkpoint: Path) -> dict[str, float]:
        """The `clean_ap50` and `attacked_ap50` of a checkpoint.

        Args:
            checkpoint: the original's, or one in its layout.
        """
        task, order, clean, attacked = self._val.with_weights(checkpoint), [], [], []
        for rows in task.batches(self._positions):
            batch = task.batch([self._positions[row] for row in rows])
            order += batch.positions
            clean += batch.clean(0, None)
            attacked += batch.predict(0, task.attack(self._plan, [0], batch, {}, None)[0], None)
        sides = {"clean_ap50": clean, "attacked_ap50": attacked}
        return {name: self._scorer.figure(order, side, clean) or 0.0 for name, side in sides.items()}
