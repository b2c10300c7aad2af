import torch
from models.common import Conv, Proto
from torch import nn


class Detect(nn.Module):
    """Four levels of four anchors, as in TPH-YOLOv5. It decodes in place, as older YOLOv5 does."""

    def __init__(self, classes):
        super().__init__()
        self.nc, self.no, self.nl, self.na = classes, classes + 5, 4, 4
        self.register_buffer("anchors", torch.rand(4, 4, 2) * 3 + 1)
        self.stride = torch.tensor([4.0, 8, 16, 32])
        self.m = nn.ModuleList(nn.Conv2d(32, 4 * self.no, 1) for _ in range(4))

    def maps(self, features):
        return [conv(level) for conv, level in zip(self.m, features)]

    def forward(self, features):
        raw, rows = [], []
        for level, anchors, stride in zip(self.maps(features), self.anchors, self.stride):
            batch, _, height, width = level.shape
            raw.append(level.view(batch, 4, self.no, height, width).movedim(2, 4))
            values = raw[-1].sigmoid()
            values[..., 0] = (2 * values[..., 0] - 0.5 + torch.arange(width)) * stride
            values[..., 1] = (2 * values[..., 1] - 0.5 + torch.arange(height)[:, None]) * stride
            values[..., 2:4] = 4 * values[..., 2:4] ** 2 * anchors.view(4, 1, 1, 2) * stride
            rows.append(values.reshape(batch, -1, self.no))
        return raw if self.training else (torch.cat(rows, 1), raw)


class Model(nn.Module):
    def __init__(self, block, head=Detect):
        """`block()` makes the layer that follows each reduction."""
        super().__init__()
        layers = [Conv(3, 32, 3, 2)]
        for _ in range(4):
            layers += [Conv(32, 32, 3, 2), block()]
        self.model = nn.Sequential(*layers, head(3))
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


class Segment(Detect):
    """Each anchor also has two mask weights."""

    def __init__(self, classes):
        super().__init__(classes + 2)
        self.nc, self.nm, self.proto, self.detect = classes, 2, Proto(32), Detect.forward

    def forward(self, features):
        masks, answer = self.proto(features[0]), self.detect(self, features)
        return (answer, masks) if self.training else (answer[0], masks, answer[1])


class CLLA(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.range, self.c_, self.attend = 2, width, nn.Softmax(-1)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))

    def forward(self, fine, coarse):
        under = torch.stack([fine[:, :, down::2, across::2] for down in (0, 1) for across in (0, 1)])
        under = torch.einsum("nbcyx->byxnc", under)
        likeness = torch.einsum("byxc,byxnc->byxn", self.q(torch.einsum("bcyx->byxc", coarse)), self.k(under)) / 2
        weights = self.attend(2 * likeness.mean(3, keepdim=True) - likeness)
        return 0.5 * coarse + 0.5 * torch.einsum("byxn,byxnc->bcyx", weights, self.v(under))


class CLLABlock(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.conv1, self.conv2, self.det = nn.Conv2d(width, 16, 1), nn.Conv2d(width, 16, 1), nn.Conv2d(16, outputs, 1)
        self.att = CLLA(16)
        self.att.q.weight.data *= 20  # so that the attention is far from even

    def forward(self, fine, coarse):
        return self.det(self.att(self.conv1(fine), self.conv2(coarse)))


class CLLADetect(Detect):
    """TPH-YOLOv5++: three levels from four feature maps."""

    def __init__(self, classes):
        super().__init__(classes)
        self.nl, self.anchors, self.stride, self.m = 3, self.anchors[1:], self.stride[1:], self.m[2:]
        self.det = CLLABlock(32, 4 * self.no)

    def maps(self, features):
        return [self.det(features[0], features[1]), self.m[0](features[2]), self.m[1](features[3])]


class DDetect(nn.Module):
    """YOLOv9's anchor-free head, on the three coarsest maps."""

    def __init__(self, classes):
        super().__init__()
        self.nc, self.reg_max, self.stride = classes, 4, torch.tensor([8.0, 16, 32])
        self.cv2, self.cv3 = (nn.ModuleList(nn.Conv2d(32, size, 1) for _ in range(3)) for size in (16, classes))

    def decoded(self, levels):
        columns = []
        for level, stride in zip(levels, self.stride):
            batch, _, height, width = level.shape
            shares = level[:, :16].reshape(batch, 4, 4, height, width).softmax(2)
            left, top, right, bottom = (shares * torch.arange(4).view(4, 1, 1)).sum(2).unbind(1)
            x = torch.arange(width) + 0.5 + (right - left) / 2
            y = torch.arange(height)[:, None] + 0.5 + (bottom - top) / 2
            boxes = torch.stack([x, y, left + right, top + bottom], 1) * stride
            columns.append(torch.cat([boxes, self.scores(level[:, 16:])], 1).flatten(2))
        return torch.cat(columns, 2)

    def scores(self, logits):
        return logits.sigmoid()

    def forward(self, features):
        raw = [torch.cat([box(x), kind(x)], 1) for x, box, kind in zip(features[1:], self.cv2, self.cv3)]
        return raw if self.training else (self.decoded(raw), raw)


class DualDDetect(DDetect):
    """The auxiliary head comes first, and the main one, which YOLOv9 predicts with, second."""

    def __init__(self, classes):
        super().__init__(classes)
        other = DDetect(classes)
        self.cv4, self.cv5 = other.cv2, other.cv3

    def forward(self, features):
        pairs = (self.cv2, self.cv3), (self.cv4, self.cv5)
        raw = [[torch.cat([box(x), kind(x)], 1) for x, box, kind in zip(features[1:], *pair)] for pair in pairs]
        return raw if self.training else ([self.decoded(levels) for levels in raw], raw)


class TemperedDetect(DDetect):
    """Its scores are not the sigmoid of its raw output."""

    def scores(self, logits):
        return (1.2 * logits + 1).sigmoid()
