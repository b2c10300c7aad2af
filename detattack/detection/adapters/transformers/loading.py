"""Loading a transformers detector and its image processor, from the hub, a folder or live objects."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from detattack.core.modules import frozen_copy
from detattack.core.user_code import blaming
from detattack.detection.adapters.base import Detector
from detattack.detection.adapters.transformers.detector import TransformersDetector
from detattack.errors import InputError, some
from detattack.settings import Model

_BORROWED_PROCESSORS = {"d_fine": "rt_detr", "rt_detr_v2": "rt_detr", "dab-detr": "conditional_detr"}
"""Model types for which transformers lists no image processor, and the type whose processor they use."""
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load(settings: Model, device: torch.device) -> Detector:
    """The adapter of `hf:NAME`, a `save_pretrained` folder, a live model, a pair with its processor, or a pipeline."""
    source, processor = settings.source, None
    if isinstance(source, transformers.Pipeline):
        source, processor = source.model, source.image_processor
    elif isinstance(source, tuple | list):
        source, processor = source
    stored = isinstance(source, str | Path)
    try:
        with _quiet():
            model = frozen_copy(_stored(str(source).removeprefix("hf:")) if stored else source, device)
            _require_detector(model)
            if settings.config:
                processor = _saved_processor(str(settings.config))
            processor = copy.deepcopy(processor) if processor else _own_processor(model, required=stored)
        with blaming("does not run as a detector"):
            return TransformersDetector(model, processor, settings)
    except InputError as error:
        raise InputError(f"{source if stored else f'the {type(source).__name__} model'}: {error}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' loading bar, and its table of weights that are missing, which are an error here."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)


def _stored(name: str) -> Any:
    with blaming("cannot be loaded"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _require_known_type(config)
        config._attn_implementation = None  # a config may name a kernel on the hub, which is remote code too
        model, loaded = transformers.AutoModelForObjectDetection.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers fills these with random numbers, and the figures would be those of another model.
    if lacking := sorted({*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])}):
        raise InputError(f"its weights do not fit its config.json, which also needs {some(lacking, 3)}")
    return model


def _require_known_type(config: Any) -> None:
    if config.model_type not in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES:
        raise InputError(f"its type is {config.model_type}, which AutoModelForObjectDetection does not load")
    if config.model_type.startswith("pp_"):  # PaddleOCR's text and layout models, whose outputs are of other kinds
        raise InputError(f"its type, {config.model_type}, is not supported; use wrap_module or wrap_predictor")


def _require_detector(model: Any) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError("it only holds a transformers detector; give that detector itself, or use wrap_module")
    _require_known_type(model.config)


def _saved_processor(name: str) -> Any:
    with blaming(f"no image processor can be loaded from {name}"):
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def _own_processor(model: Any, *, required: bool) -> Any:
    """The processor that was saved with the model, or else the default one of its type.

    With `required`, failing to fetch a processor from the hub is an error. A live model may have outlived its source.
    """
    origin, kind = model.name_or_path, model.config.model_type
    if origin and Path(origin).is_dir():
        if any((Path(origin) / name).is_file() for name in _PROCESSOR_FILES):
            return _saved_processor(origin)
    elif origin:
        with suppress(*[] if required else [InputError]):
            return _saved_processor(origin)
    classes = IMAGE_PROCESSOR_MAPPING_NAMES.get(_BORROWED_PROCESSORS.get(kind, kind))
    if not classes:
        raise InputError("it has no image processor; give the folder of one as --config")
    return getattr(transformers, classes["torchvision"])()
