import copy
import json
import sys
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import detattack
from detattack import Attacker, InputError, Model, check_detector
from detattack.cli import main
from detattack.core.boxes import Objects
from detattack.core.pixels import to_tensor
from detattack.core.randomness import Randomness
from detattack.data import demo
from detattack.data.images import read_picture
from detattack.detection.adapters import family, load_detector
from tests.conftest import calm, rows_of
from tests.detection.families import (
    CPU,
    assert_attacks_move_the_scores,
    assert_same_rows,
    frameworks_imported_by,
    head_of,
    scene,
    snapshot,
)

NAMES = demo.CLASSES[:3]
EDGES = {"size": {"shortest_edge": 64, "longest_edge": 96}}
SQUARE = {"size": {"height": 64, "width": 64}}
PROCESSORS = {
    "detr": ("DetrImageProcessor", EDGES),
    "conditional_detr": ("ConditionalDetrImageProcessor", EDGES),
    "deformable_detr": ("DeformableDetrImageProcessor", EDGES),
    "yolos": ("YolosImageProcessor", EDGES),
    "rt_detr": ("RTDetrImageProcessor", SQUARE),
    "d_fine": ("RTDetrImageProcessor", SQUARE),
}


def small_settings(kind):
    stages = {"depths": [1] * 4, "hidden_sizes": [8, 16, 16, 16], "embedding_size": 8, "out_indices": [2, 3, 4]}
    layers = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    layers |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 12}
    if kind == "yolos":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        return sizes | {"image_size": [64, 96], "num_detection_tokens": 12, "initializer_range": 0.1}
    if kind in ("rt_detr", "d_fine"):
        layers |= {"encoder_hidden_dim": 32, "encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
        return layers | {"backbone_config": transformers.RTDetrResNetConfig(**stages)}
    return layers | {"backbone_config": transformers.ResNetConfig(**stages), "init_std": 0.1, "d_model": 64}


def build(kind, names=NAMES):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(names)), **small_settings(kind))
    model = calm(transformers.AutoModelForObjectDetection.from_config(config), torch.rand(4, 3, 64, 64))
    for weight in model.parameters():
        if not weight.any():  # the box heads start at zero, and would have no gradient
            weight.data.normal_(0, 0.02)
    name, options = PROCESSORS[kind]
    return model, getattr(transformers, name)(**options)


built = cache(build)


@cache
def adapter(kind):
    return load_detector(Model(built(kind), precision="float32"), CPU)


def own_rows(model, processor, picture, **options):
    with torch.no_grad():
        outputs = model(**processor(images=Image.fromarray(picture), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0, [picture.shape[:2]], **options)
    return torch.column_stack([found["boxes"], found["scores"], found["labels"]]).numpy()


@pytest.fixture
def folder(tmp_path):
    for part in built("detr"):
        part.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("kind", PROCESSORS)
def test_every_type_predicts_as_transformers_does_and_keeps_the_contract(kind):
    for picture in (scene(), scene((150, 90))):
        assert_same_rows(rows_of(adapter(kind), picture), own_rows(*built(kind), picture))
    check_detector(adapter(kind), [scene()])
    check_detector(load_detector(Model(built(kind), precision="bfloat16"), CPU), [scene()])


@pytest.mark.parametrize("kind", PROCESSORS)
def test_every_type_yields_to_the_attacks(kind):
    assert_attacks_move_the_scores(adapter(kind), scene())


@pytest.mark.parametrize("kind", ["detr", "rt_detr", "d_fine"])
def test_the_gradient_is_whole_also_where_training_detaches(kind):
    detector = adapter(kind)
    layout = detector.layout((64, 64))

    def total(images):
        return detector.candidates(images, layout)[0].logits.sum()

    images = to_tensor([scene((64, 64))]).requires_grad_()
    (gradient,) = torch.autograd.grad(total(images), images)
    step = 3e-5 * gradient.sign()
    assert (total(images + step) - total(images - step)).item() == pytest.approx(
        2 * (gradient * step).sum().item(), rel=0.05
    )


@pytest.mark.parametrize(
    "processor",
    [
        transformers.DetrImageProcessor(**EDGES),
        transformers.DetrImageProcessorPil(**EDGES),
        transformers.DetrImageProcessor(**EDGES, resample=Image.Resampling.BICUBIC, image_mean=[0.2, 0.5, 0.9]),
        transformers.DetrImageProcessor(**EDGES, do_normalize=False, do_rescale=False),
        transformers.DetrImageProcessor(size={"max_height": 96, "max_width": 96}, pad_size={"height": 96, "width": 96}),
    ],
)
def test_the_attack_sees_what_the_processor_makes(processor):
    detector, seen = load_detector(Model((built("detr")[0], processor), precision="float32"), CPU), {}
    detector.fast.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True)
    noise = np.random.default_rng(0).integers(64, 192, (150, 260, 3), np.uint8)
    layout = detector.layout(noise.shape[:2])
    detector.candidates(layout.place(to_tensor([noise])), layout)
    wanted = processor(images=Image.fromarray(noise), return_tensors="pt")
    level = 1 / 255 / 0.224 if processor.do_normalize else 1
    assert layout.antialias
    assert (seen["pixel_values"] - wanted["pixel_values"]).abs().max() < 1.5 * level
    assert (seen.get("pixel_mask", 1) == wanted["pixel_mask"]).all()


def test_a_processor_that_no_gradient_can_follow_is_refused():
    class Mirroring(transformers.DetrImageProcessor):
        def resize(self, image, *args, **kwargs):
            return super().resize(image.flip(-1), *args, **kwargs)

    with pytest.raises(InputError, match="Mirroring does more than resize"):
        load_detector((built("detr")[0], Mirroring(**EDGES)), CPU)


@pytest.mark.parametrize("kind", ["detr", "deformable_detr", "d_fine"])
def test_the_loss_is_that_of_transformers(kind):
    (model, processor), detector, picture = built(kind), adapter(kind), scene((64, 64))
    labels = [{"class_labels": torch.tensor([2]), "boxes": torch.tensor([[0.375, 0.5, 0.25, 0.5]])}]
    wanted = model(**processor(images=picture, return_tensors="pt"), labels=labels)
    target = Objects(torch.tensor([[16.0, 16, 32, 48]]), torch.ones(1), torch.tensor([2]))
    parts = detector.losses(to_tensor([picture]), detector.layout((64, 64)), [target], Randomness.seeded(0, "a"))
    assert (parts["box"] + parts["class"]).item() == pytest.approx(wanted.loss.item(), rel=1e-3)
    if kind != "d_fine":
        assert parts["class"].item() == pytest.approx(wanted.loss_dict["loss_ce"].item(), rel=1e-3)


def test_labels_that_are_not_in_use_are_no_classes():
    model, processor = build("conditional_detr", ["N/A", "car", "N/A", "bus"])
    detector, own = load_detector((model, processor), CPU), own_rows(model, processor, scene())
    own = own[own[:, 5] % 2 == 1]
    own[:, 5] //= 2
    assert detector.names == ["car", "bus"]
    assert_same_rows(rows_of(detector, scene()), own)
    check_detector(detector, [scene()])


def test_every_way_to_give_a_model_finds_its_processor(folder):
    model, processor = built("detr")
    wanted, reloaded = own_rows(model, processor, scene()), type(model).from_pretrained(folder)
    pipeline = transformers.pipeline("object-detection", model=reloaded, image_processor=processor, device="cpu")
    given = [f"hf:{folder}", torch.nn.DataParallel(reloaded), pipeline, Model(model, config=folder)]
    for source in [*given, (model, processor)]:
        assert_same_rows(Attacker(source, precision="float32").predict([scene()])[0], wanted)


def test_a_model_without_a_processor_gets_the_default_of_its_type():
    assert load_detector(built("d_fine")[0], CPU).layout((50, 70)).size == (640, 640)


def test_max_det_cuts_the_list_and_lifts_the_processors_own_cap():
    model, processor = build("conditional_detr", list("abcdefghij"))
    for most, count in ((None, 100), (7, 7), (110, 110)):
        assert len(rows_of(load_detector(Model((model, processor), max_det=most), CPU), scene())) == count


def test_a_live_model_is_left_as_it_is():
    model, processor = build("rt_detr")
    before = snapshot(model.train())
    Attacker(Model((model, processor)), attack="tog-vanishing", steps=1, precision="bfloat16")([scene()])
    assert snapshot(model) == before


def test_the_command_attacks_and_scores_a_folder(folder, scenes, tmp_path, capsys):
    capsys.readouterr()
    common = ["--model", str(folder), "--data", str(scenes), "--limit", "1", "--quiet"]
    assert main(["det", *common, "--attack", "auto", "--out", str(tmp_path / "run")]) == 0
    assert main(["eval", *common, "--images", str(tmp_path / "run/images"), "--out", str(tmp_path / "eval")]) == 0
    assert detattack.load_run(tmp_path / "eval")["outcomes"] == detattack.load_run(tmp_path / "run")["outcomes"]
    assert not capsys.readouterr().err


def rewrite(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder_layers": 3}, "weights do not fit its config.json.*decoder.layers.2"),
        ({"id2label": {"0": "a"}, "label2id": {"a": 0}}, "weights do not fit its config.json.*class_labels"),
        ({"model_type": "vit"}, "its type is vit"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "cannot be loaded.*custom code"),
    ],
)
def test_a_folder_that_holds_no_whole_detector_is_refused(folder, changes, message):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    rewrite(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        load_detector(folder, CPU)
    assert not (folder / "ran").exists()


def test_no_pickle_runs_its_code(folder):
    class Trap:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="cannot be loaded"):
        load_detector(folder, CPU)
    assert not (folder / "ran").exists()


def test_a_kernel_that_the_config_names_is_not_fetched(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    rewrite(folder / "config.json", attn_implementation="no-one/no-kernel")
    assert load_detector(folder, CPU).model.config._attn_implementation == "sdpa"


def test_other_live_models_are_not_taken_for_it():
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8)
    assert family(Model(transformers.ResNetForImageClassification(config))) is None
    with pytest.raises(InputError, match="only holds a transformers detector"):
        load_detector(torch.nn.Sequential(built("detr")[0]), CPU)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "detattack.detection.adapters.transformers.loading", raising=False)
    with pytest.raises(InputError, match=r"needs transformers.*\[transformers\]"):
        load_detector("hf:some/model", CPU)


def test_its_user_imports_no_other_framework(folder):
    assert frameworks_imported_by(f"import detattack; detattack.Attacker({str(folder)!r})") == {"transformers"}


def test_the_trained_detr_predicts_as_transformers_does_and_yields(shared):
    try:
        model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    except OSError as error:
        pytest.skip(f"facebook/detr-resnet-50 cannot be fetched from the model hub: {error}")
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 224, "longest_edge": 320})
    attacker = Attacker((model, processor), attack="vanishing", steps=4)
    picture = read_picture(min((shared / "data/coco/val2017").iterdir()))
    (ours,), own = attacker.predict([picture]), own_rows(model, processor, picture)
    own[:, 5] = [attacker.names.index(model.config.id2label[int(label)]) for label in own[:, 5]]
    assert len(attacker.names) == 80
    assert_same_rows(ours, own, score=1e-3)
    before, after = (len(found.confident(0.25)) for found in attacker.detect([picture, *attacker([picture])]))
    assert before > 2 * max(after, 1)


def test_the_objectness_of_every_decoder_layer_is_that_of_transformers():
    (model, processor), head = built("detr"), head_of(adapter("detr"), scene((64, 64)))
    inputs, training = processor(images=scene((64, 64)), return_tensors="pt"), copy.deepcopy(model)
    training.config.auxiliary_loss = True
    labels = [{"class_labels": torch.tensor([0]), "boxes": torch.full((1, 4), 0.5)}]
    layers = [*training(**inputs, labels=labels).auxiliary_outputs, model(**inputs)]
    wanted = [1 - layer["logits"].softmax(2)[..., -1] for layer in layers]
    assert torch.allclose(torch.cat([*head.earlier, head.objectness]).sigmoid(), torch.cat(wanted), atol=1e-4)


@pytest.mark.parametrize(("kind", "attack"), [("detr", "vanishing"), ("detr", "untargeted"), ("rt_detr", "untargeted")])
def test_on_a_gpu(cards, kind, attack):
    assert (Attacker(built(kind), device="1", attack=attack, steps=2)(scene()) != scene()).any()
