import torch
from models.common import Conv
from torch import nn


class Detect(nn.Module):
    """Four levels of four anchors, as in TPH-YOLOv5. It decodes in place, as older YOLOv5 does."""

    def __init__(self, classes):
        super().__init__()
        self.nc, self.no, self.nl, self.na = classes, classes + 5, 4, 4
        self.register_buffer("anchors", torch.rand(4, 4, 2) * 3 + 1)
        self.stride = torch.tensor([4.0, 8, 16, 32])
        self.m = nn.ModuleList(nn.Conv2d(32, 4 * self.no, 1) for _ in range(4))

    def forward(self, features):
        raw, rows = [], []
        for level, conv, anchors, stride in zip(features, self.m, self.anchors, self.stride):
            batch, _, height, width = level.shape
            raw.append(conv(level).view(batch, 4, self.no, height, width).movedim(2, 4))
            values = raw[-1].sigmoid()
            values[..., 0] = (2 * values[..., 0] - 0.5 + torch.arange(width)) * stride
            values[..., 1] = (2 * values[..., 1] - 0.5 + torch.arange(height)[:, None]) * stride
            values[..., 2:4] = 4 * values[..., 2:4] ** 2 * anchors.view(4, 1, 1, 2) * stride
            rows.append(values.reshape(batch, -1, self.no))
        return raw if self.training else (torch.cat(rows, 1), raw)


class Model(nn.Module):
    def __init__(self, block):
        """`block()` makes the layer that follows each reduction."""
        super().__init__()
        layers = [Conv(3, 32, 3, 2)]
        for _ in range(4):
            layers += [Conv(32, 32, 3, 2), block()]
        self.model = nn.Sequential(*layers, Detect(3))
        for position, layer in enumerate(self.model):
            layer.i, layer.f = position, -1
        self.model[-1].f = [2, 4, 6, 8]
        self.names = ["car", "truck", "bus"]
        self.hyp = {"box": 0.07, "obj": 0.15, "cls": 0.18, "anchor_t": 3.0}

    def forward(self, x):
        outputs = []
        for layer in self.model[:-1]:
            outputs.append(x := layer(x))
        return self.model[-1](outputs[2::2])
