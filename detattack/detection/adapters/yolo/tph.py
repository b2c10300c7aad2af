"""Forward passes for the layers that TPH-YOLOv5 (Zhu et al. 2021) and TPH-YOLOv5++ (Zhao et al. 2023) add.

A checkpoint brings each layer's submodules and settings, so these classes have no constructors. Their names and
attributes are the checkpoint's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detattack.detection.adapters.yolo.anchor_head import AnchorHead

_MASKED = -100
"""What Swin adds to the attention logit of two tokens that must not see each other."""


class ChannelAttentionModule(nn.Module):
    """CBAM's weight for each channel."""

    shared_MLP: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return (self.shared_MLP(x.mean((2, 3))) + self.shared_MLP(x.amax((2, 3)))).sigmoid()[..., None, None]


class SpatialAttentionModule(nn.Module):
    """CBAM's weight for each pixel."""

    conv2d: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2d(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()


class CBAM(nn.Module):
    """The convolutional block attention module (Woo et al. 2018)."""

    channel_attention: nn.Module
    spatial_attention: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.channel_attention(x)
        return x * self.spatial_attention(x)


class TransformerLayer(nn.Module):
    """TPH's has two pre-LayerNorms and a ReLU. Upstream YOLOv5's, of the same name, has neither."""

    q: nn.Module
    k: nn.Module
    v: nn.Module
    ma: nn.Module
    fc1: nn.Module
    fc2: nn.Module

    def forward(self, tokens: Tensor) -> Tensor:
        first, second, activation = (getattr(self, name, nn.Identity()) for name in ("ln1", "ln2", "act"))
        normed = first(tokens)
        tokens = tokens + self.ma(self.q(normed), self.k(normed), self.v(normed), need_weights=False)[0]
        return tokens + self.fc2(activation(self.fc1(second(tokens))))


class Mlp(nn.Module):
    """Swin's feed-forward layers."""

    fc1: nn.Module
    act: nn.Module
    fc2: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class WindowAttention(nn.Module):
    """Self-attention inside each window, with a bias for each relative position."""

    num_heads: int
    qkv: nn.Module
    proj: nn.Module
    relative_position_bias_table: Tensor
    relative_position_index: Tensor

    def forward(self, windows: Tensor, penalty: Tensor | None) -> Tensor:
        """`windows` is (batch, window, token, channel), and `penalty` (window, token, token)."""
        query, key, value = self.qkv(windows).unflatten(3, (3, self.num_heads, -1)).permute(3, 0, 1, 4, 2, 5)
        bias = self.relative_position_bias_table[self.relative_position_index.long()].permute(2, 0, 1)
        if penalty is not None:
            bias = bias + penalty[:, None]
        return self.proj(F.scaled_dot_product_attention(query, key, value, bias).transpose(2, 3).flatten(3))


class SwinTransformerLayer(nn.Module):
    """Attention in windows, which every second layer shifts."""

    window_size: int
    shift_size: int
    norm1: nn.Module
    norm2: nn.Module
    attn: nn.Module
    mlp: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.transpose(1, 3)  # width before height: the weights were trained on transposed maps
        side, shift = self.window_size, self.shift_size
        _, rows, columns, _ = tokens.shape
        grid = F.pad(self.norm1(tokens), (0, 0, 0, -columns % side, 0, -rows % side)).roll((-shift, -shift), (1, 2))
        attended = self.attn(self._windows(grid), self._penalty(grid) if shift else None)
        attended = attended.unflatten(1, (grid.shape[1] // side, -1)).unflatten(3, (side, side)).transpose(2, 3)
        tokens = tokens + attended.reshape(grid.shape).roll((shift, shift), (1, 2))[:, :rows, :columns]
        return (tokens + self.mlp(self.norm2(tokens))).transpose(1, 3)

    def _windows(self, grid: Tensor) -> Tensor:
        side = self.window_size
        return grid.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def _penalty(self, grid: Tensor) -> Tensor:
        """Keeps apart the tokens that the shift wrapped around."""
        rows, columns = (torch.arange(-length, 0, device=grid.device) for length in grid.shape[1:3])
        row_band, column_band = ((at >= -self.window_size).long() + (at >= -self.shift_size) for at in (rows, columns))
        regions = 3 * row_band[:, None] + column_band
        # The weights expect the original's slip: of the first band of rows, only row 0 is split by column.
        regions[1 : -self.window_size] = 0
        labels = self._windows(regions[None, :, :, None])[0]
        return (labels != labels.transpose(1, 2)).to(grid.dtype) * _MASKED


class SwinTransformerBlock(nn.Module):
    """Swin layers, after a convolution where the width changes."""

    conv: nn.Module | None
    tr: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.tr(x if self.conv is None else self.conv(x))


class CLLA(nn.Module):
    """Cross-layer local attention: each coarse pixel attends to the fine pixels under it, the least like it most."""

    range: int
    q: nn.Module
    k: nn.Module
    v: nn.Module

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        side, (rows, columns) = self.range, coarse.shape[2:]
        patches = F.pad(fine, [side // 2 - 1] * 4).unfold(2, side, 2).unfold(3, side, 2)[:, :, :rows, :columns]
        tokens = patches.flatten(4).movedim(1, 4)
        query = self.q(coarse.movedim(1, 3))[:, :, :, None]
        # The original reflects the likenesses about their mean. A softmax ignores the shift, so negating is the same.
        weights = (-(query * self.k(tokens)).sum(4, keepdim=True) / side).softmax(3)
        return ((weights * self.v(tokens)).sum(3).movedim(3, 1) + coarse) / 2


class CLLABlock(nn.Module):
    """Brings both maps to one width, joins them, and predicts a level."""

    conv1: nn.Module
    conv2: nn.Module
    att: nn.Module
    det: nn.Module

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.det(self.att(self.conv1(fine), self.conv2(coarse)))


class CLLADetect(AnchorHead):
    """The head of TPH-YOLOv5++. Its first level also reads a finer feature map, which has no level of its own."""

    det: nn.Module

    def maps(self, features: list[Tensor]) -> list[Tensor]:
        fine, first, *others = features
        return [self.det(fine, first), *super().maps(others)]
