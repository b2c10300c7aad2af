"""The classifier attacks, by name."""

from functools import partial

from torch import Tensor

from detattack.classification import art_attacks, interference, minimal, objectives, sigma_zero, sparse
from detattack.core import rules, transforms
from detattack.core.attack import Attack, noise
from detattack.core.budgets import unit_mean
from detattack.core.corrupting import CORRUPTION_ATTACKS
from detattack.core.recipes import Recipe, quarter, shrinking

USUAL_EPS = 0.06
USUAL_COLOUR_EPS = 16 / 255
DEFAULT = "margin-pgd"
"""`pgd` fools far fewer chips on some networks, which would make them look safer than they are."""
AUTO = ("pgd", "margin-pgd", "mi-fgsm")
"""What `auto` tries."""
LADDER = {"margin-pgd": 6}
"""What an audit tries on its rungs, with the steps for each rung."""

_READS = ("steps", "step_size", "target")


def _gradient(summary: str, recipe: Recipe) -> Attack:
    return Attack(summary=summary, run=objectives.cross_entropy, recipe=recipe, reads=_READS)


def two_scales(gradient: Tensor, *, coarse: int = 33, fine: int = 5, weight: float = 0.4) -> Tensor:
    """Smooth a gradient at two scales. Models agree most on its broad shapes, and partly on its edges.

    Args:
        gradient: of a batch.
        coarse: the side of the wide Gaussian.
        fine: the side of the narrow one.
        weight: the size of the fine part, where that of the coarse part is 1.
    """
    broad, edges = (unit_mean(transforms.gaussian_smoothing(gradient, side=side)) for side in (coarse, fine))
    return broad.add_(edges, alpha=weight)


_on_momentum = Recipe(rule=rules.momentum).combined
_own_limit = partial(Attack, combines=False, bounded=False)
_generator = partial(
    Attack, run=objectives.generated, recipe=Recipe(steps=300), combines=False, reads=("steps", "target", "fit_data")
)

ATTACKS = {
    "fgsm": _gradient("one sign step", Recipe(steps=1)),
    "i-fgsm": _gradient("ten sign steps of eps/10", Recipe()),
    "pgd": _gradient("a random start, and steps of eps/4", Recipe(schedule=quarter, random_start=True)),
    "margin-pgd": Attack(
        summary="our strongest white-box attack: log-odds, momentum, shrinking steps",
        run=objectives.log_odds,
        recipe=Recipe(rule=partial(rules.momentum, decay=0.5), schedule=shrinking(1.0, 0.1), steps=20, rounded=True),
        reads=_READS,
    ),
    **{
        name: _gradient(summary, _on_momentum([name]))
        for name, summary in {
            "mi-fgsm": "momentum",
            "ni-fgsm": "Nesterov momentum",
            "nam": "a Nadam step (reconstruction)",
            "vmi-fgsm": "momentum with variance tuning",
            "dim": "MI-FGSM with random resizing and padding",
            "tim": "MI-FGSM with a smoothed gradient",
            "sim": "MI-FGSM over five brightness scales",
            "admix": "MI-FGSM with other classes mixed in",
            "pam": "MI-FGSM over paths to three greys (reconstruction)",
            "bsr": "MI-FGSM over 20 block-shuffled, rotated copies",
            "bsr-shuffle": "BSR's ablation: shuffle only",
            "bsr-rotate": "BSR's ablation: rotation only",
            "tbaa": "look-ahead, speckle transform and quasi-hyperbolic momentum (partly a reconstruction)",
            "tbaa-no-abn": "TBAA's ablation: no look-ahead",
            "tbaa-no-st": "TBAA's ablation: no speckle transform",
            "tbaa-no-qhm": "TBAA's ablation: plain momentum",
        }.items()
    },
    "transfer": Attack(
        summary="our recipe for black-box use (--victim)",
        run=objectives.log_odds,
        recipe=Recipe(
            rule=rules.momentum,
            transforms=(transforms.jitter,),
            smoothing=two_scales,
            schedule=shrinking(1.0, 0.2),
            steps=50,
        ),
        reads=_READS,
        revision=2,
    ),
    "fast-cw": _generator(
        summary="a U-Net trained on the C&W loss (reconstruction)",
        fit=partial(objectives.fit_generator, discriminator=False),
    ),
    "unet-gan": _generator(
        summary="the same with a discriminator (reconstruction)",
        fit=partial(objectives.fit_generator, discriminator=True),
    ),
    "sigma-zero": _own_limit(
        summary="sparse: gradient descent on a smooth count of the changed pixels",
        run=sigma_zero.sigma_zero,
        recipe=Recipe(steps=300),
        reads=("steps", "target", "pixels"),
    ),
    "de-jsma": _own_limit(
        summary="sparse: saliency picks pixels, evolution their values (reconstruction)",
        run=sparse.de_jsma,
        reads=("target", "pixels"),
    ),
    "jsma": _own_limit(summary="sparse: raise the most salient pixel", run=sparse.jsma, reads=("target", "pixels")),
    "one-pixel": _own_limit(
        summary="sparse, queries only", run=sparse.one_pixel, reads=("target", "pixels", "queries")
    ),
    "deepfool": _own_limit(
        summary="the nearest boundary in L2", run=minimal.deepfool, recipe=Recipe(steps=50), reads=("steps", "target")
    ),
    "sparsefool": _own_limit(
        summary="the nearest boundary in L1", run=minimal.sparsefool, recipe=Recipe(steps=20), reads=("steps", "target")
    ),
    "cw": _own_limit(
        summary="Carlini and Wagner's L2",
        run=minimal.carlini_wagner,
        recipe=Recipe(steps=100),
        reads=("steps", "target"),
        may_give_up=True,
    ),
    "interference": _own_limit(
        summary="a coherent, structured pattern; queries only (reconstruction)",
        run=interference.interference,
        reads=("target", "queries", "energy"),
    ),
    "interference-random": _own_limit(
        summary="its control: random search with as many queries",
        run=partial(interference.interference, random_search=True),
        reads=("target", "queries", "energy"),
    ),
    "square": Attack(
        summary="Square Attack, from ART", run=art_attacks.square, combines=False, reads=("queries",), may_give_up=True
    ),
    "autoattack": Attack(
        summary="AutoAttack, from ART", run=art_attacks.autoattack, combines=False, reads=(), may_give_up=True
    ),
    "patch": _own_limit(
        summary="one adversarial patch for every chip, from ART",
        run=art_attacks.patch,
        fit=art_attacks.fit_patch,
        recipe=Recipe(steps=100),
        reads=("steps", "target", "fit_data"),
    ),
    "noise": Attack(summary="the control: random signs, same budget", run=noise, combines=False, reads=(), needs=()),
    **CORRUPTION_ATTACKS,
}
