"""What both YOLO families share: the layer list, the letterbox and NMS."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from detattack.core.modules import for_gradients, fused, probe_image, weights_digest
from detattack.core.pixels import Picture, Size, resize, to_tensor
from detattack.detection.adapters.base import Detections, Detector, Inference, Layout

_LOWEST_SCORE = 0.001
_MOST_CANDIDATES = 30_000  # as in ultralytics


class Layers(nn.Module):
    """Runs a YOLO layer list, in which each layer's `f` names the layers that feed it."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Any) -> Any:
        outputs: list[Any] = []
        layer: Any
        for layer in self.layers:
            if outputs:
                x = outputs[layer.f] if isinstance(layer.f, int) else [outputs[source] for source in layer.f]
            outputs.append(layer(x))
        return outputs[-1]


class YoloDetector(Detector):
    suppresses = True
    """False for a head that is trained to need no NMS."""

    def __init__(
        self, model: nn.Module, names: list[str], strides: list[float], inference: Inference, *, shared: bool = False
    ) -> None:
        """`model` is a frozen copy, or with `shared` a model in training, which is used as it is."""
        self.names, self.strides, self.inference = names, strides, inference
        self.device = next(model.parameters()).device
        self.stride = max(int(max(strides)), 32)
        self.imgsz = -(-(inference.imgsz or 640) // self.stride) * self.stride
        iou = 0.7 if inference.iou is None else inference.iou
        self.settings = {"imgsz": self.imgsz, "iou": iou, "max_det": inference.max_det or 500}
        self.digest = "" if shared else weights_digest(model)
        self.model = model if shared else fused(model, self._probe)
        self.fast = model if shared else for_gradients(self.model, self._probe, inference.precision)

    def _probe(self, model: nn.Module) -> Tensor:
        return self._decoded(model, probe_image(3, 2 * self.stride, 2 * self.stride, self.device))[1]

    @abstractmethod
    def _decoded(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Every candidate's corners and class scores."""

    def layout(self, size: Size) -> Layout:
        ratio = self.imgsz / max(size)
        height, width = (max(round(length * ratio), 1) for length in size)
        rows, columns = -height % self.stride, -width % self.stride
        return Layout((height, width), (height + rows, width + columns), rows // 2, columns // 2)

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        height, width = pictures[0].shape[:2]
        layout = self.layout((height, width))
        inputs = layout.place(to_tensor([resize(picture, layout.size) for picture in pictures], self.device))
        found = []
        for boxes, scores in zip(*self._decoded(self.model, inputs)):
            rows = self._select(boxes, scores)
            rows[:, :4] = layout.to_fractions(rows[:, :4]).clamp(0, 1) * rows.new_tensor([width, height] * 2)
            found.append(rows.cpu().numpy())
        return found

    def _select(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """ultralytics' NMS, without its time limit: the boxes that it drops would read as a successful attack."""
        if self.inference.multi_label or not self.suppresses:
            index, labels = (scores > _LOWEST_SCORE).nonzero().T
        else:
            best, labels = scores.max(1)
            index = (best > _LOWEST_SCORE).nonzero()[:, 0]
            labels = labels[index]
        rows = torch.cat([boxes[index], scores[index, labels, None], labels[:, None]], 1)
        rows = rows[rows[:, 4].argsort(descending=True, stable=True)[:_MOST_CANDIDATES]]
        most = self.settings["max_det"]
        if not self.suppresses:
            return rows[:most]
        # NMS is quadratic, and a box's fate depends only on better ones: stop as soon as enough survive.
        considered = 2 * most
        while True:
            best = rows[:considered].double()
            kept = nms(best[:, :4] + best[:, 5:] * 1e5, best[:, 4], self.settings["iou"])
            if len(kept) >= most or considered >= len(rows):
                return rows[kept[:most]]
            considered *= 2
