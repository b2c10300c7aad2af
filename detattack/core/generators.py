"""Perturbation generators, trained once and then applied in one pass: UEA, Fast C&W and Attack-UNet-GAN."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.core.attack import Job, Weights
from detattack.core.budgets import Budget
from detattack.core.loop import gradients_on
from detattack.core.randomness import global_seed


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.LeakyReLU(0.2))


class UNet(nn.Module):
    """Maps an image of any size to a perturbation in [-1, 1]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(channels, 16, 2), _block(16, 32, 2), _block(32, 64, 2), _block(64, 64, 2)])
        self.up = nn.ModuleList([_block(128, 32), _block(64, 32), _block(48, 16)])
        self.out = nn.ConvTranspose2d(16, channels, 4, 2, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = 2 * images - 1, []
        for block in self.down:
            skips.append(x := block(x))
        for block, skip in zip(self.up, skips[-2::-1]):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return self.out(x)[:, :, : images.shape[2], : images.shape[3]].tanh()


def _perturb(generator: UNet, images: Tensor, budget: Budget, attention: Tensor | float) -> Tensor:
    return budget.around(images)(images + min(budget.eps, 1) * attention * generator(images))


@dataclass
class TrainingBatch:
    """One batch of training: a job, and the mean loss of its attacked images."""

    job: Job
    loss: Callable[[Tensor], Tensor]
    attention: Tensor | float = 1.0


@gradients_on()
def train_generator(batches: Callable[[], TrainingBatch], *, rate: float, discriminator: bool) -> Weights:
    """Adam for as many steps as the job's recipe has. The discriminator is a least-squares patch GAN."""
    batch = batches()
    channels, device = batch.job.clean.shape[1], batch.job.clean.device
    with global_seed(batch.job.rng.seeds()[0], device):
        generator = UNet(channels).to(device)
        critic = nn.Sequential(_block(channels, 8, 2), _block(8, 16, 2), _block(16, 32, 2), nn.Conv2d(32, 1, 1)).to(
            device
        )
    optimisers = [torch.optim.Adam(network.parameters(), rate) for network in (generator, critic)]

    def update(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    for _ in range(batch.job.recipe.steps):
        clean = batch.job.clean
        attacked = _perturb(generator, clean, batch.job.budget, batch.attention)
        loss = batch.loss(attacked)
        if discriminator:
            update(optimisers[1], (critic(clean) - 1).square().mean() + critic(attacked.detach()).square().mean())
            loss = loss + (critic(attacked) - 1).square().mean()
        update(optimisers[0], loss)
        batch = batches()
    return dict(generator.state_dict())


@torch.no_grad()
def generate(job: Job, attention: Tensor | float = 1.0) -> Tensor:
    """The job's images as its fitted generator perturbs them, with each pixel's change weighted by `attention`."""
    with torch.device("meta"):
        generator = UNet(job.clean.shape[1])
    generator.load_state_dict(job.fitted, assign=True)
    return _perturb(generator.to(job.clean.device), job.clean, job.budget, attention)
