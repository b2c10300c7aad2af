from functools import partial

import pytest
import torch

from detattack.core import transforms
from detattack.core.attack import Job
from detattack.core.budgets import L2, Linf
from detattack.core.evolution import evolve
from detattack.core.loop import descend
from detattack.core.randomness import Randomness
from detattack.core.recipes import PARTS, Recipe, constant
from detattack.core.transforms import View

GREY = torch.full((3, 1, 24, 32), 128 / 255)


def brightness(view):
    return view.images.square().mean((1, 2, 3))


def darken(recipe, names="abc", budget=None, **settings):
    rng = Randomness.seeded(0, names)
    settings.setdefault(
        "partners", lambda position, stream: torch.rand(1, generator=torch.Generator()).expand(1, 24, 32)
    )
    return descend(GREY[: len(names)], brightness, recipe, budget or Linf(10 / 255), rng, **settings)


@pytest.mark.parametrize("part", PARTS)
def test_every_part_descends_within_the_budget_whatever_the_batch(part):
    recipe = Recipe(steps=3).combined([part])
    together = darken(recipe).images
    assert (together - GREY).mean() * 255 < -6
    assert (together - GREY).abs().max() * 255 < 10.001
    assert torch.equal(darken(recipe, "c").images[0], together[2])


def test_parts_multiply_their_copies():
    assert darken(Recipe(steps=2).combined(["bsr", "sim", "dim", "tim"])).notes["gradients"] == [2 * 20 * 5] * 3


def test_l2_steps_reach_the_edge_of_the_ball():
    lengths = (darken(Recipe(), budget=L2(0.5)).images - GREY).flatten(1).norm(dim=1)
    assert lengths.tolist() == pytest.approx([0.5] * 3, abs=0.005)


def test_a_stopped_image_stays_put_and_costs_nothing_more():
    floors = torch.tensor([126.5, 123.5, 0]) / 255
    result = darken(Recipe(schedule=constant(1 / 255)), stop=lambda images, losses: losses.sqrt() < floors)
    assert (result.images[:, 0, 0, 0] * 255).round().tolist() == [126, 123, 118]
    assert result.notes["gradients"] == [3, 6, 10]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_flow_whatever_mode_the_caller_is_in(mode):
    with mode():
        attacked = descend(GREY.clone(), brightness, Recipe(), Linf(4 / 255), Randomness.seeded(0, "abc")).images
    assert (attacked * 255).round().unique().tolist() == [124]


def test_a_masked_gradient_is_noticed():
    result = descend(
        GREY, lambda view: view.images.round().sum((1, 2, 3)), Recipe(), Linf(0.1), Randomness.seeded(0, "abc")
    )
    assert result.notes["zero_gradient"] == [True] * 3
    assert darken(Recipe()).notes["zero_gradient"] == [False] * 3


@pytest.mark.parametrize(
    "transform",
    [
        partial(transforms.resize_and_pad, chance=1, growth=1.4),
        transforms.shuffle_and_rotate,
        partial(transforms.jitter, gain=0),
    ],
)
def test_boxes_follow_the_pixels(transform):
    images = torch.zeros(12, 1, 100, 160)
    images[:, :, 38:42, 98:102] = 1
    box = torch.tensor([[98 / 160, 0.38, 102 / 160, 0.42]])
    (view,) = transform(View(images, list(range(12)), Randomness.seeded(0, range(12))))
    errors, moves = [], []
    for row, image in enumerate(view.images[:, 0]):
        if image.sum() > 7:  # otherwise the spot was cut or turned out of its block
            ys, xs = (image > 0.3).nonzero().T.float() + 0.5
            centre = view.move(box.expand(len(view.index), 1, 4))[row].view(2, 2).mean(0) * torch.tensor([160, 100])
            errors.append((centre - torch.stack([xs.mean(), ys.mean()])).abs().max())
            moves.append((centre - torch.tensor([100, 40])).abs().max())
    assert len(errors) > 5
    assert max(errors) < 1.5
    assert max(moves) > 4


def test_behind_a_transform_an_image_settles_after_eight_passes_in_a_row_without_a_loss():
    scripts = [[1] + [0] * 29, [0] * 7 + [1] + [0] * 22, [1] * 30]
    losses = iter(torch.tensor(scripts).T.float())

    def scripted(view):
        pull = brightness(view)
        return pull - pull.detach() + next(losses)[view.index]

    recipe = Recipe(steps=30).then(lambda view: iter([view]))
    job = Job(clean=GREY, budget=Linf(10 / 255), recipe=recipe, rng=Randomness.seeded(0, "abc"))
    assert job.settle(scripted, patience=2).notes["gradients"] == [9, 16, 30]


def test_evolution_beats_random_search_and_keeps_its_budget():
    def fitness(genes, active):
        cost = (genes - 0.3).square().sum(2)
        return cost, cost < 1e-3

    evolved, guessed = (
        evolve(fitness, Randomness.seeded(0, "ab"), genes=6, population=20, queries=1010, random_search=blind)
        for blind in (False, True)
    )
    assert evolved.solved.all()
    assert (evolved.genes - 0.3).abs().max() < 0.04
    assert (evolved.queries < 1010).all()
    assert not guessed.solved.any()
    assert guessed.queries.tolist() == [1010, 1010]
