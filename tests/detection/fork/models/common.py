"""A small YOLOv5 fork for the tests. Class and attribute names are those that real checkpoints have.

The forward passes are written plainly, apart from the product's, so that they can check it.
"""

import torch
from torch import nn


class Conv(nn.Module):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs, eps=1e-3, momentum=1), nn.LeakyReLU(0.1)

    def forward(self, x):
        x = self.act(self.bn(self.conv(x)))
        return self.extra(x) if hasattr(self, "extra") else x


class Gate(nn.Module):
    """The fork's own layer."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width, 1, 1))

    def forward(self, x):
        return x * (x * self.gain).sigmoid()


class C3(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.cv1, self.cv2, self.cv3, self.m = (
            Conv(width, width // 2),
            Conv(width, width // 2),
            Conv(width, width),
            inner,
        )

    def forward(self, x):
        halves = [self.m(self.cv1(x)), self.cv2(x)]
        return self.cv3(torch.cat(halves, 1))


class C3TR(C3):
    pass


class C3STR(C3):
    pass


class SPP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv1, self.cv2 = Conv(width, width // 2), Conv(width * 2, width)
        self.m = nn.ModuleList(nn.MaxPool2d(side, 1, side // 2) for side in (3, 5, 7))

    def forward(self, x):
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], 1))


class ChannelAttentionModule(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.avg_pool, self.max_pool, self.sigmoid = nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1), nn.Sigmoid()
        self.shared_MLP = nn.Sequential(nn.Linear(width, width // 16), nn.ReLU(), nn.Linear(width // 16, width))

    def forward(self, x):
        total = sum(self.shared_MLP(pool(x).flatten(1)) for pool in (self.avg_pool, self.max_pool))
        return self.sigmoid(total).view(*total.shape, 1, 1)


class SpatialAttentionModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv2d, self.sigmoid = nn.Conv2d(2, 1, 7, padding=3), nn.Sigmoid()

    def forward(self, x):
        return self.sigmoid(self.conv2d(torch.cat([x.mean(1, True), x.max(1, True).values], 1)))


class CBAM(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.channel_attention, self.spatial_attention = ChannelAttentionModule(width), SpatialAttentionModule()

    def forward(self, x):
        for attention in (self.channel_attention, self.spatial_attention):
            x = attention(x) * x
        return x


class TransformerLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln1, self.ln2, self.ma = nn.LayerNorm(width), nn.LayerNorm(width), nn.MultiheadAttention(width, 4)
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.dropout, self.act = nn.Dropout(0.1), nn.ReLU(True)

    def forward(self, x):
        x = x + self.ma(*(part(self.ln1(x)) for part in (self.q, self.k, self.v)))[0]
        return x + self.fc2(self.fc1(self.ln2(x)).relu())


class TransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.linear, self.c2 = None, nn.Linear(width, width), width
        self.tr = nn.Sequential(TransformerLayer(width))

    def forward(self, x):
        tokens = torch.einsum("bct->tbc", x.flatten(2))
        return torch.einsum("tbc->bct", self.tr(tokens + self.linear(tokens))).reshape(x.shape)


class DropPath(nn.Module):
    drop_prob = 0.1


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.drop1, self.drop2 = nn.Dropout(0), nn.Dropout(0)


class WindowAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.dim, self.window_size, self.num_heads, self.scale = width, (8, 8), heads, (width // heads) ** -0.5
        self.relative_position_bias_table = nn.Parameter(torch.randn(225, heads))
        index = [[(a // 8 - b // 8 + 7) * 15 + a % 8 - b % 8 + 7 for b in range(64)] for a in range(64)]
        self.register_buffer("relative_position_index", torch.tensor(index))
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.attn_drop, self.proj_drop, self.softmax = nn.Dropout(0), nn.Dropout(0), nn.Softmax(-1)

    def forward(self, window, regions):
        query, key, value = self.qkv(window).reshape(len(window), 64, 3, self.num_heads, -1).unbind(2)
        scores = torch.einsum("bqhc,bkhc->bqkh", query, key) * self.scale
        scores = scores + self.relative_position_bias_table[self.relative_position_index]
        scores = scores - 100 * (regions.reshape(64, 1, 1) != regions.reshape(1, 64, 1))
        return self.proj(torch.einsum("bqkh,bkhc->bqhc", scores.softmax(2), value).reshape(window.shape))


class SwinTransformerLayer(nn.Module):
    def __init__(self, width, shift):
        super().__init__()
        self.window_size, self.shift_size, self.mlp_ratio = 8, shift, 4
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn, self.drop_path, self.mlp = WindowAttention(width, 2), DropPath(), Mlp(width)

    def forward(self, x):
        tokens = torch.einsum("bcyx->bxyc", x)
        batch, rows, columns, width = tokens.shape
        grid = tokens.new_zeros(batch, (rows + 7) // 8 * 8, (columns + 7) // 8 * 8, width)
        grid[:, :rows, :columns] = self.norm1(tokens)
        grid, regions = grid.roll((-self.shift_size,) * 2, (1, 2)), torch.zeros(grid.shape[1:3])
        if self.shift_size:
            for i, band in enumerate(([0, -8], [-8, -7, -6, -5], [-4, -3, -2, -1])):  # the first band is the quirk
                regions[band, :-8], regions[band, -8:-4], regions[band, -4:] = 3 * i, 3 * i + 1, 3 * i + 2
        mixed = torch.zeros_like(grid)
        for top in range(0, grid.shape[1], 8):
            for left in range(0, grid.shape[2], 8):
                down, across = slice(top, top + 8), slice(left, left + 8)
                mixed[:, down, across] = self.attn(grid[:, down, across], regions[down, across])
        tokens = tokens + mixed.roll((self.shift_size,) * 2, (1, 2))[:, :rows, :columns]
        tokens = tokens + self.mlp.fc2(self.mlp.act(self.mlp.fc1(self.norm2(tokens))))
        return torch.einsum("bxyc->bcyx", tokens)


class SwinTransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.window_size, self.shift_size = None, 8, 4
        self.tr = nn.Sequential(SwinTransformerLayer(width, 0), SwinTransformerLayer(width, 4))

    def forward(self, x):
        return self.tr(x)


class Proto(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv1 = Conv(width, 2)

    def forward(self, x):
        return self.cv1(x)


class Grouped(nn.Module):
    """Like EMA attention, it views groups of channels as images. Channels-last allows that only in a batch of one."""

    def forward(self, x):
        groups = x.view(len(x) * 4, -1, *x.shape[2:])
        return (groups * groups.mean((1, 2, 3), keepdim=True).sigmoid()).reshape(x.shape)


class Strided(nn.Module):
    """Like a compiled operator, it takes its input's memory to be contiguous, and is silently wrong otherwise."""

    def forward(self, x):
        _, channels, height, width = x.shape
        return x.clone().as_strided(x.shape, (channels * height * width, height * width, width, 1))


class Tapped(Conv):
    """It also reads its convolution's output before BatchNorm, which folding changes."""

    def forward(self, x):
        raw = self.conv(x)
        return self.act(self.bn(raw)) + raw


class AutoShape(nn.Module):
    """torch.hub's wrapper, with its settings."""

    conf, iou, agnostic, multi_label, classes, max_det = 0.25, 0.45, False, False, None, 1000

    def __init__(self, model):
        super().__init__()
        self.model = model
