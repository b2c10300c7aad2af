"""What both YOLO families share: the layer list, the letterbox and NMS."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detattack.core.boxes import Detections, extent
from detattack.core.modules import probe_image, weights_digest
from detattack.core.pixels import Picture, Size, resize, to_tensor
from detattack.core.preparation import Prepared, prepare
from detattack.detection.adapters import nms
from detattack.detection.adapters.base import Detector, Layout
from detattack.settings import Model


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
        self, model: nn.Module, names: list[str], strides: list[float], settings: Model, *, shared: bool = False
    ) -> None:
        """`model` is a frozen copy, or with `shared` a model in training, which is used as it is."""
        self.names, self.strides, self._multi_label = names, strides, bool(settings.multi_label)
        self.device = next(model.parameters()).device
        self.stride = max(int(max(strides)), 32)
        self.imgsz = -(-(settings.imgsz or 640) // self.stride) * self.stride
        iou = nms.USUAL_IOU if settings.iou is None else settings.iou
        self.settings = {"imgsz": self.imgsz, "iou": iou, "max_det": settings.max_det or nms.USUAL_MAX_DET}
        self.digest = "" if shared else weights_digest(model)
        probe = probe_image(3, 2 * self.stride, 2 * self.stride, self.device)
        copies = Prepared(model, model) if shared else prepare(model, self._outputs, probe, settings.precision)
        self.model, self.fast = copies.model, copies.fast

    def _outputs(self, model: nn.Module, inputs: Tensor) -> Any:
        """What the prepared copies must agree on, with gradients."""
        return self._decoded(model, inputs)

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
            index, labels = nms.ranked(scores, multi_label=self._multi_label or not self.suppresses)
            boxes, scores, most = boxes[index], scores[index, labels], self.settings["max_det"]
            kept = nms.survivors(boxes, scores, labels, self.settings["iou"], most) if self.suppresses else slice(most)
            boxes = layout.to_fractions(boxes[kept]).clamp(0, 1) * boxes.new_tensor(extent((height, width)))
            found.append(Detections(boxes, scores[kept], labels[kept]))
        return found
