"""Structured interference (after Zhou et al. 2025): a reconstruction, and a model of the image only.

Every quantity is relative to the chip: pixels, fractions of its band, and a ratio to its energy.
"""

import torch
from torch import Tensor

from detattack.classification.job import ChipJob
from detattack.classification.search import USUAL_QUERIES, search
from detattack.core.loop import Perturbed
from detattack.core.pixels import per_image

SEGMENTS = 4
USUAL_ENERGY = 0.25
_AXIS_GENES = 2 + SEGMENTS


def _response(genes: Tensor, length: int) -> Tensor:
    """A point's response along one axis, of unit energy. Genes: the band's extent, the offset, the segments' phases."""
    frequency = torch.fft.fftfreq(length, device=genes.device)
    narrowest = min(2 * SEGMENTS / length, 1)
    extent, offset = narrowest ** genes[:, :1], (0.25 + 0.5 * genes[:, 1:2]) * length
    position = (frequency / extent + 0.5) * SEGMENTS
    taper = torch.sin(torch.pi * position.frac()).abs() * ((position >= 0) & (position < SEGMENTS))
    phase = genes[:, 2:].gather(1, position.long().clamp(0, SEGMENTS - 1)) - frequency * offset
    response = torch.fft.ifft(torch.polar(taper, 2 * torch.pi * phase))
    return response / response.abs().square().sum(1, keepdim=True).sqrt().clamp(min=1e-12)


def field(genes: Tensor, chip: Tensor, cap: float) -> Tensor:
    """The complex interference for each row of `genes`, with at most `cap` times the chip's energy.

    The transform is linear, so adding this to the complex chip equals adding its spectrum to the chip's.
    """
    rows, columns = (
        _response(part, length) for part, length in zip(genes[:, 1:].split(_AXIS_GENES, 1), chip.shape[1:])
    )
    amplitude = (cap * genes[:, 0] * chip.square().sum() / len(chip)).sqrt()
    return per_image(amplitude) * rows[:, None, :, None] * columns[:, None, None, :]


def interference(job: ChipJob, *, random_search: bool = False) -> Perturbed:
    """Queries only: the search sees class probabilities, and stops at the first misclassification."""
    cap = USUAL_ENERGY if job.settings.energy is None else job.settings.energy
    chips = job.clean * torch.exp(1j * (job.phases() if job.phases else torch.zeros_like(job.clean)))

    def paint(genes: Tensor, i: int) -> Tensor:
        summed = chips[i] + field(genes, job.clean[i], cap)
        return torch.hypot(summed.real, summed.imag)

    best, evolved = search(
        job,
        paint,
        job.everyone,
        genes=1 + 2 * _AXIS_GENES,
        population=40,
        queries=job.settings.queries or USUAL_QUERIES,
        random_search=random_search,
    )
    return job.result(best, queries=evolved.queries.tolist(), energy=(cap * evolved.genes[:, 0]).tolist())
