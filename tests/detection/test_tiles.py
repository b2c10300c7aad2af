import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detattack import Attacker, Detections, InputError, check_detector, wrap_module, wrap_predictor
from detattack.core.boxes import iou
from detattack.core.transforms import View
from detattack.data import demo
from detattack.data.images import encode
from detattack.detection import perturb
from detattack.detection.adapters.tiles import grid, merged
from detattack.options import Options
from detattack.resolving import single_plan
from tests.conftest import change
from tests.toys import BrightCells, cells_picture


@given(st.integers(20, 900), st.integers(20, 900), st.integers(32, 400), st.sampled_from([0, 0.1, 0.2, 0.33, 0.5]))
def test_the_grid_is_sahis(height, width, side, overlap):
    from sahi.slicing import get_slice_bboxes

    ours = [
        [columns.start, rows.start, columns.stop, rows.stop] for rows, columns in grid((height, width), side, overlap)
    ]
    assert ours == get_slice_bboxes(height, width, side, side, False, overlap, overlap)


def test_confident_boxes_merge_and_faint_ones_enlarge_nothing():
    rows = [[0, 0, 10, 10, 0.9, 0], [5, 0, 14, 10, 0.5, 0], [0, 0, 200, 200, 0.1, 0], [6, 0, 16, 10, 0.4, 0]]
    found = merged(Detections.of([*rows, [0, 0, 10, 10, 0.3, 1]]))
    assert found.rows() == pytest.approx(np.array([[0, 0, 14, 10, 0.9, 0], rows[3], [0, 0, 10, 10, 0.3, 1]]))


@pytest.fixture(scope="module")
def frame(pictures):
    return np.hstack(pictures[:2])


def test_predictions_are_sahis(frame):
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    attacker = Attacker(demo.DETECTOR, tile=512, tile_overlap=0.3)
    check_detector(attacker.detector, [frame])
    ours = attacker.detect([frame])[0].confident(0.25)
    model = AutoDetectionModel.from_pretrained("ultralytics", model_path=str(demo.DETECTOR), confidence_threshold=0.25)
    model.model.overrides["iou"] = 0.7
    sliced = {"slice_height": 512, "slice_width": 512, "overlap_height_ratio": 0.3, "overlap_width_ratio": 0.3}
    result = get_sliced_prediction(frame, model, verbose=0, **sliced)
    theirs = Detections.of([[*p.bbox.to_xyxy(), p.score.value, p.category.id] for p in result.object_prediction_list])
    assert len(ours) > 10
    assert ours.rows() == pytest.approx(theirs.best_first().rows(), abs=0.01)


@pytest.mark.parametrize("attack", ["vanishing", "tog-vanishing", "untargeted", "mislabel", "vanishing+dim"])
def test_one_perturbation_serves_every_tile(detect, frame, tmp_path, attack):
    (tmp_path / "frame.png").write_bytes(encode(frame))
    report = detect(data=tmp_path / "frame.png", attack=attack, tile=640, eps=16 / 255, steps=6)
    assert (report["linf"], report["settings"]["tile"]) == (16, 640)
    assert report["results"][0]["asr_by_goal"]["untargeted"] > (0.3 if "dim" in attack else 0.7)
    assert report["asr"] > 0.1


def test_an_untiled_attack_leaves_a_tiler_most_of_its_objects(frame):
    tiled, whole = (Attacker(demo.DETECTOR, attack="vanishing", **tiles) for tiles in ({"tile": 640}, {}))
    clean, *left = (len(tiled.detect([each])[0].confident(0.25)) for each in (frame, *whole([frame]), *tiled([frame])))
    assert left[0] > 0.5 * clean > 2 * left[1]


@pytest.mark.parametrize("half", [False, True])
def test_each_tiles_objects_are_where_the_tile_shows_them(monkeypatch, half):
    monkeypatch.setattr(perturb, "_LARGEST_FLOAT32_FRAME", 0 if half else 10**9)
    picture = cells_picture((0, 1, 0), (3, 6, 1), size=(64, 112))
    attacker = Attacker(
        wrap_module(BrightCells(), ["a", "b"]), attack="mislabel", eps=40 / 255, tile=64, tile_overlap=0.25
    )
    (attacked,), (clean,) = attacker([picture]), attacker.detect([picture])
    found = attacker.detect([attacked])[0].confident(0.25)
    assert change(picture, attacked).max() == 40
    assert found.labels[iou(clean[:2].boxes, found.boxes).argmax(1)].tolist() == (1 - clean[:2].labels).tolist()


def test_a_function_can_be_tiled_and_bad_settings_are_refused():
    corner = wrap_predictor(lambda picture: [[0, 0, 4, 4, 0.5, 0]], ["a"])
    (found,) = Attacker(corner, tile=32, tile_overlap=0).detect([np.zeros((32, 70, 3), np.uint8)])
    assert found.boxes[:, 0].tolist() == [0, 32, 38]
    for options, cause in (({"tile_overlap": 0.2}, "without --tile"), ({"tile": 32, "tile_overlap": 1}, "limit")):
        with pytest.raises(InputError, match=cause):
            Attacker(corner, **options)


def test_the_gradient_sums_over_the_whole_frame_and_the_overlapping_tiles():
    attacker = Attacker(wrap_module(BrightCells(), ["a", "b"]), tile=64, tile_overlap=0.25)
    batch = perturb.Batch(pictures=[cells_picture(size=(64, 112))], names=["a"])
    job, _ = perturb.make_job(single_plan(Options()), [attacker.detector], batch)
    leaf = job.clean.clone().requires_grad_()
    loss = job.objective(lambda surrogate: lambda view: view.images.sum((1, 2, 3)))(View(leaf, [0], job.rng))
    assert torch.autograd.grad(loss, leaf)[0][0, 0, 0, ::16].tolist() == [2, 2, 2, 3, 2, 2, 2]
