"""Between 8-bit pictures and tensors, and how far two pictures are apart."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

Picture = np.ndarray
"""(height, width, channel) uint8; RGB, or one grey channel."""

type Size = tuple[int, int]
"""Height and width."""


def to_tensor(
    pictures: Sequence[Picture], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Tensor:
    """Pictures of one size as a batch in [0, 1], laid out channels-last."""
    return torch.from_numpy(np.stack(pictures)).to(device).permute(0, 3, 1, 2).to(dtype).div_(255)


def to_levels(images: Tensor) -> Tensor:
    """A batch as the uint8 grey levels that its files would hold."""
    return (images.detach() * 255).round_().clamp_(0, 255).byte()


def to_pictures(images: Tensor) -> list[Picture]:
    """A batch in [0, 1] as pictures."""
    return list(to_levels(images).permute(0, 2, 3, 1).contiguous().cpu().numpy())


def same_size_batches(sizes: Sequence[Size], length: Callable[[Size], int]) -> list[list[int]]:
    """Positions in `sizes`, in batches of one size and at most `length(size)`. No image is padded for another."""
    by_size = defaultdict(list)
    for position, size in enumerate(sizes):
        by_size[size].append(position)
    lengths = {size: length(size) for size in by_size}
    return [same[i : i + lengths[size]] for size, same in by_size.items() for i in range(0, len(same), lengths[size])]


def whole_levels(images: Tensor) -> Tensor:
    """The nearest image that an 8-bit file can hold."""
    return (images * 255).round_().div_(255)


def straight_through(images: Tensor, result: Tensor) -> Tensor:
    """`result` going forward, and the identity going backward."""
    return images + (result - images).detach()


def per_image(values: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over a batch."""
    return values.reshape(-1, 1, 1, 1)


def resize(picture: Picture, size: Size) -> Picture:
    """Bilinear without antialiasing, which is how both detector frameworks resize."""
    if picture.shape[:2] == size:
        return picture
    return cv2.resize(picture, size[::-1], interpolation=cv2.INTER_LINEAR).reshape(*size, -1)


def ssim(first: Picture, second: Picture) -> float | None:
    """Mean SSIM over channels (Wang et al. 2004): 11x11 Gaussian window, sigma 1.5. None if the window does not fit."""
    height, width = first.shape[:2]
    if min(height, width) < 11:
        return None
    # Strips stay in the processor's cache, which makes this several times faster on large pictures.
    strips = (_ssim_map(first[top : top + 74], second[top : top + 74]) for top in range(0, height - 10, 64))
    return sum(float(strip.sum(dtype=np.float64)) for strip in strips) / ((height - 10) * (width - 10) * first.shape[2])


def _ssim_map(first: Picture, second: Picture) -> np.ndarray:
    def local_mean(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values, (11, 11), 1.5)[5:-5, 5:-5]

    a, b = first.astype(np.float32), second.astype(np.float32)
    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = 2 * mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    covariance, variances = 2 * local_mean(a * b) - product, local_mean(a * a + b * b) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return (product + c1) * (covariance + c2) / ((squares + c1) * (variances + c2))


def distances(clean: Picture, attacked: Picture, *, with_ssim: bool = True) -> dict[str, float | None]:
    """SSIM, L∞ in grey levels, L2 over [0, 1] pixels, and the number of changed pixels. SSIM is the slow one."""
    change, black = cv2.absdiff(clean, attacked).reshape(clean.shape), (0,) * clean.shape[2]
    return {
        "ssim": ssim(clean, attacked) if with_ssim else None,
        "linf": int(change.max()),
        "l2": cv2.norm(change) / 255,
        "changed_pixels": change[..., 0].size - cv2.countNonZero(cv2.inRange(change, black, black)),
    }
