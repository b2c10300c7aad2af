"""The adapter of transformers' set-prediction detectors: DETR and its descendants, and YOLOS."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.ops import box_convert

from detattack.core.boxes import Detections, Objects
from detattack.core.modules import probe_image, weights_digest
from detattack.core.pixels import Picture, Size
from detattack.core.preparation import has_fast_bfloat16, prepare
from detattack.core.randomness import Randomness
from detattack.detection.adapters.base import Candidates, Detector, Layout, any_class, one_against_rest
from detattack.detection.adapters.labels import NO_CLASS, Labels
from detattack.detection.adapters.transformers.preprocessing import Preprocessing
from detattack.detection.adapters.whole_gradient import WholeGradient
from detattack.settings import Model

_PROBE_SIDE = 96
_SOFTMAX_TYPES = ("detr", "table-transformer", "yolos")
"""Their classes share a softmax with "no object", which comes last. The others have a sigmoid for each class."""
_CLASS_LOSSES = ("loss_ce", "loss_vfl", "loss_mal")
"""How transformers' names for the class terms begin. The rest of its loss is for the boxes."""
_PROCESSOR_SETTINGS = ("size", "pad_size", "do_resize", "do_rescale", "do_normalize", "image_mean", "image_std")
"""Those that the report shows, and that keep two runs apart."""


class _InBfloat16(nn.Module):
    """Runs one part of a float32 network in bfloat16."""

    def __init__(self, part: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.part, self._device_type = part, device.type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, torch.bfloat16):
            outputs = self.part(*args, **kwargs)
        return tree_map_only(Tensor, Tensor.float, outputs)


def _accelerated(model: Any, precision: str | None) -> Any:
    """Fold the backbone's BatchNorm in place, and return the copy for gradients.

    Its backbone and encoder may be bfloat16. Its decoder never is, since bfloat16 cannot place a small box.
    """
    reduced = precision == "bfloat16" or (precision != "float32" and has_fast_bfloat16(model.device))
    swapped: dict[int, Any] = {}
    for holder in [part for part in model.modules() if type(part).__name__.endswith("ConvEncoder")]:
        probe = probe_image(3, _PROBE_SIDE, _PROBE_SIDE, model.device)
        copies = prepare(holder.model, lambda backbone, images: backbone(images), probe, precision)
        holder.model = copies.model
        reduced = copies.fast is not copies.model
        swapped[id(holder.model)] = _InBfloat16(copies.fast, model.device)
    if not reduced:
        return model
    if (encoder := getattr(model.base_model, "encoder", None)) is not None:
        swapped[id(encoder)] = _InBfloat16(encoder, model.device)
    return copy.deepcopy(model, swapped | {id(weight): weight for weight in model.parameters()})


class TransformersDetector(Detector):
    """A transformers detector with its image processor.

    Args:
        model: a frozen copy of what `AutoModelForObjectDetection` loads.
        processor: its image processor.
        settings: the user's settings for this model.
    """

    loss_parts = ("box", "class")

    def __init__(self, model: Any, processor: Any, settings: Model) -> None:
        self.device, self.digest = model.device, weights_digest(model)
        self.model, self.fast, self._processor = model, _accelerated(model, settings.precision), processor
        self.preprocessing = Preprocessing(processor, self.device)
        named = model.config.id2label
        self._labels = Labels([str(named.get(label, NO_CLASS)) for label in range(len(named))], self.device)
        self.names = self._labels.names
        self.softmax_queries = model.config.model_type in _SOFTMAX_TYPES
        self._scores_layers = self.softmax_queries and hasattr(model.base_model, "decoder")
        stated = processor.to_dict()
        self.settings = {name: stated[name] for name in _PROCESSOR_SETTINGS if stated.get(name) is not None}
        self.settings |= {"max_det": settings.max_det} if settings.max_det else {}
        takes_cap = "top_k" in inspect.signature(processor.post_process_object_detection).parameters
        self._cap = {"top_k": settings.max_det} if settings.max_det and takes_cap else {}

    def layout(self, size: Size) -> Layout:
        return self.preprocessing.layout(size)

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        outputs = self.model(**self.preprocessing(list(pictures)), return_dict=True)
        sizes = [picture.shape[:2] for picture in pictures]
        results = self._processor.post_process_object_detection(outputs, threshold=0, target_sizes=sizes, **self._cap)
        return [self._labels.detections(result) for result in results]

    def candidates(self, inputs: Tensor, layout: Layout) -> list[Candidates]:
        arguments = self.preprocessing.normalised(inputs, layout)
        with WholeGradient():
            outputs = self.fast(**arguments, output_hidden_states=self._scores_layers, return_dict=True)
        logits = one_against_rest(outputs.logits) if self.softmax_queries else outputs.logits
        boxes = layout.to_network(box_convert(outputs.pred_boxes, "cxcywh", "xyxy"))
        head = Candidates(logits[..., self._labels.numbers], lambda: boxes, fixed=False, queries=True)
        if self.softmax_queries:
            head.objectness = any_class(outputs.logits)
        if self._scores_layers:  # its first state is its input, and its last is the head's
            normalise, classify = self.fast.model.decoder.layernorm, self.fast.class_labels_classifier
            head.earlier = [any_class(classify(normalise(state))) for state in outputs.decoder_hidden_states[1:-1]]
        return [head]

    def losses(self, inputs: Tensor, layout: Layout, targets: Sequence[Objects], rng: Randomness) -> dict[str, Tensor]:
        """One image at a time, since transformers divides each loss by a count over its whole batch."""
        totals, class_terms = [], []
        for image, objects in zip(inputs.split(1), (each.with_area() for each in targets)):
            boxes = box_convert(layout.to_fractions(objects.boxes), "xyxy", "cxcywh")
            labels = [{"class_labels": self._labels.numbers[objects.labels], "boxes": boxes}]
            outputs = self.fast(**self.preprocessing.normalised(image, layout), labels=labels, return_dict=True)
            totals.append(outputs.loss)
            terms = [value for name, value in outputs.loss_dict.items() if name.startswith(_CLASS_LOSSES)]
            class_terms.append(torch.stack(terms).sum())
        classes = torch.stack(class_terms)
        return {"box": torch.stack(totals) - classes, "class": classes}
