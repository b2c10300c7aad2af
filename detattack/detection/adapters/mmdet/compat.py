"""Every patch of mmcv, mmengine and mmdet. Importing this module mends only what the installed stack lacks.

On `mmcv-lite` it gives mmdet the compiled ops that torchvision or plain PyTorch computes exactly.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from detattack.errors import InputError

type Pair = int | tuple[int, int]


def _missing(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"this model needs mmcv's compiled op {name}, which mmcv-lite does not have")

    return refuse


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.float()
    return torchvision.ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold)


def _roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    if pool_mode != "avg":
        _missing("roi_align with max pooling")()
    return torchvision.ops.roi_align(features, rois, output_size, spatial_scale, sampling_ratio, aligned)


def _deform_conv2d(
    features: Tensor, offset: Tensor, weight: Tensor, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, *_: Any
) -> Tensor:
    return _modulated_deform_conv2d(features, offset, None, weight, None, stride, padding, dilation)


def _modulated_deform_conv2d(
    features: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *_: Any,
) -> Tensor:
    """mmcv's further arguments are the numbers of groups, which torchvision reads from the shapes."""
    reach = zip(features.shape[2:], weight.shape[2:], *map(nn.modules.utils._pair, (stride, padding, dilation)))
    size = [(length + 2 * pad - spread * (kernel - 1) - 1) // step + 1 for length, kernel, step, pad, spread in reach]

    def as_mmcv_reads(maps: Tensor) -> Tensor:
        """DyHead passes maps that are larger than the output, and mmcv takes the start of each image's memory."""
        if list(maps.shape[2:]) == size:
            return maps
        return maps.flatten(1)[:, : maps.shape[1] * size[0] * size[1]].unflatten(1, (-1, *size))

    mask = None if mask is None else as_mmcv_reads(mask)
    return torchvision.ops.deform_conv2d(features, as_mmcv_reads(offset), weight, bias, stride, padding, dilation, mask)


def _sigmoid_focal_loss(
    logits: Tensor, labels: Tensor, gamma: float, alpha: float, weight: Tensor | None, reduction: str
) -> Tensor:
    """mmdet calls this on CUDA only. The label after the last class is the background."""
    if weight is not None or reduction != "none":
        _missing("sigmoid_focal_loss with weights or a reduction")()
    wanted = F.one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits.dtype)
    return torchvision.ops.sigmoid_focal_loss(logits, wanted, alpha, gamma)


def _stand_in_for_compiled_ops() -> None:
    extension = sys.modules["mmcv._ext"] = module_from_spec(ModuleSpec("mmcv._ext", None))
    vars(extension).update(__getattr__=_missing, nms=_nms)
    ops = import_module("mmcv.ops")
    for name, function, users in (
        ("roi_align", _roi_align, ["roi_align"]),
        ("deform_conv2d", _deform_conv2d, ["deform_conv", "saconv"]),
        ("modulated_deform_conv2d", _modulated_deform_conv2d, ["modulated_deform_conv"]),
        ("sigmoid_focal_loss", _sigmoid_focal_loss, []),
    ):
        for module in (ops, *(sys.modules[f"mmcv.ops.{user}"] for user in users)):
            vars(module)[name] = function
    # Deformable attention then takes mmcv's own PyTorch path on a GPU too.
    vars(sys.modules["mmcv.ops.multi_scale_deform_attn"])["IS_CUDA_AVAILABLE"] = False


def package_folder(package: str) -> str:
    """Where a package is installed, for a config that is named `package::path`.

    Args:
        package: its name, such as `mmdet`.
    """
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise InputError(f"the config needs the package {package}, which is not installed")
    return str(Path(spec.origin).parent)


def _mend_mmengine() -> None:
    read = import_module(f"{__package__}.checkpoints").load_from_local  # torch.load refuses mmengine's own files
    import_module("mmengine.runner").CheckpointLoader.register_scheme("", read, force=True)
    # Every Runner asks `pkgutil.find_loader`, which Python 3.14 does not have, whether mmcv is compiled.
    vars(import_module("mmengine.utils.dl_utils.misc"))["pkgutil"] = SimpleNamespace(
        find_loader=lambda name: COMPILED or None
    )
    if find_spec("pkg_resources") is None:  # which `mmdet::` bases go through
        vars(import_module("mmengine.config.config")).update(
            get_installed_path=package_folder, is_installed=lambda package: find_spec(package) is not None
        )


def _mend_mmdet() -> None:
    """In mmdet 3.3.0 SSD cannot predict: the base class asks for a `loss_cls`, which its head does not have."""
    import_module("mmdet.models.dense_heads").SSDHead.loss_cls = property(lambda head: head._modules.get("loss_cls"))


def _contiguous(op: nn.Module, inputs: tuple) -> tuple:
    return tuple(part.contiguous() if isinstance(part, Tensor) else part for part in inputs)


def feed_ops_contiguously(model: nn.Module) -> None:
    """mmcv's compiled ops read any tensor as if it were contiguous, and return nonsense for a channels-last one.

    Args:
        model: a private copy, whose layers from `mmcv.ops` are given contiguous inputs from now on.
    """
    for module in model.modules():
        if type(module).__module__.startswith("mmcv.ops"):
            module.register_forward_pre_hook(_contiguous)


def setting(module: nn.Module, **attributes: Any) -> Any:
    """A context in which a module has other plain attributes. Any that it sets meanwhile are forgotten too.

    Args:
        module: the module alone, without its children.
        attributes: their values in the context.
    """
    return patch.dict(vars(module), attributes)


def without(module: nn.Module, *children: str) -> Any:
    """A context in which a module lacks some of its children, such as a mask head.

    Args:
        module: the parent.
        children: their names. One that it does not have is passed over.
    """
    return patch.dict(module._modules, {name: None for name in children if name in module._modules})


def answer_once(model: nn.Module, method: str, outputs: Any) -> None:
    """Make a loop's next call to its model return outputs that are ready. mmengine's hooks have no other way to.

    Args:
        model: the runner's.
        method: `val_step` or `test_step`.
        outputs: what the call returns.
    """

    def answer(batch: Any) -> Any:
        del vars(model)[method]
        return outputs

    vars(model)[method] = answer


@contextmanager
def isolated_loss(head: nn.Module) -> Iterator[None]:
    """A context in which a training loss depends on its image alone, and leaves nothing behind.

    Args:
        head: the module whose loss is taken.
    """
    with ExitStack() as stack:
        # mmdet averages its counts over all ranks, which would wait for ever on a rank that takes fewer steps.
        stack.enter_context(patch("mmdet.utils.dist_utils.dist", SimpleNamespace(is_available=bool)))
        if hasattr(head, "initial_epoch"):  # TOOD asks the runner whether its warm-up is over
            hub = import_module("mmengine.logging").MessageHub.get_current_instance()
            stack.enter_context(patch.dict(hub.runtime_info, epoch=head.initial_epoch))
        # DDOD weighs its levels by the objects that it has seen, and Dynamic R-CNN moves its thresholds by them.
        lists = {name: list(value) for name, value in vars(head).items() if isinstance(value, list)}
        stack.enter_context(setting(head, **lists | {name: [] for name in lists if name.endswith("_history")}))
        for loss in (module for module in head.modules() if type(module).__module__.startswith("mmdet.models.losses")):
            counts = {name: buffer.clone() for name, buffer in loss.named_buffers(recurse=False)}  # Seesaw's and GHM's
            stack.enter_context(patch.dict(loss._buffers, counts))
        yield


if not all(find_spec(package) for package in ("mmcv", "mmengine", "mmdet")):
    raise InputError(
        'mmdetection models need the extra: pip install ".[mmdet]", or ".[mmdet,mmcv-lite]" if you have no mmcv'
    )

COMPILED = find_spec("mmcv._ext") is not None
"""Whether mmcv has its compiled ops."""

if not COMPILED:
    _stand_in_for_compiled_ops()
_mend_mmengine()
_mend_mmdet()
