"""Reports as a notebook uses them, and pictures in the forms that it holds."""

import copy
import json
import pickle
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import yaml
from PIL import ExifTags, Image

import detattack
from detattack import Attacker, InputError, load_run, wrap_module
from detattack.data.images import read_picture
from tests.conftest import ROOT, change
from tests.toys import BrightCells, cells_picture

CELLS = wrap_module(BrightCells(), ["a", "b"])
PICTURE = cells_picture((0, 1, 0), (1, 2, 1))
TENSOR = torch.from_numpy(PICTURE).permute(2, 0, 1)
MARKUP = '"><script>alert(1)</script>&amp;'


@pytest.fixture
def stored(tmp_path):
    """A copy of the first release's folders."""
    return shutil.copytree(ROOT / "tests/runs/format_1", tmp_path / "stored")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two budgets, of which only the second hides the two cells, on two victims, of which one sees only the left."""
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "data").mkdir()
    Image.fromarray(PICTURE).save(folder / "data/two.cells.png")
    victims = [detattack.Model(wrap_module(BrightCells(sees=slice(32)), ["a", "b"]), name="left"), CELLS]
    options = {"attack": "vanishing", "eps": [1 / 255, 64 / 255], "victim": victims[::-1], "quiet": True}
    return detattack.attack_detector(CELLS, folder / "data", out=folder / "run", **options)


def rewrite(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def elements(html):
    """Each tag with its attributes, and all the text."""
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(html)
    return tags, "".join(texts)


def marked(image, path):
    """Where `image` differs from the file at `path`."""
    return change(read_picture(path), np.asarray(image)).any(2)


def test_a_report_is_still_its_file(finished):
    parsed = json.loads((finished.folder / "report.json").read_text())
    assert isinstance(finished, dict) and finished == parsed == json.loads(json.dumps(finished))
    assert yaml.safe_load(yaml.safe_dump(finished)) == parsed == yaml.safe_load(yaml.dump(finished))
    for twin in (pickle.loads(pickle.dumps(finished)), copy.copy(finished), copy.deepcopy(finished), finished.copy()):
        assert twin == parsed and twin.draw() == finished.draw()


def test_the_page_is_shown_in_a_sandbox_and_the_table_once_it_is_gone(stored):
    rewrite(stored / "labelled/report.json", lambda report: report["results"][0].update(victim=MARKUP))
    rewrite(stored / "labelled/report.json", lambda report: report["warnings"].append(MARKUP))
    report = load_run(stored / "labelled")
    ((tag, attributes),), _ = elements(report._repr_html_())
    assert (tag, attributes["sandbox"]) == ("iframe", "")
    assert attributes["srcdoc"] == (stored / "labelled/report.html").read_text(encoding="utf-8")
    shutil.rmtree(stored)
    tags, text = elements(report._repr_html_())
    assert {tag for tag, _ in tags} == {"table", "tr", "th", "td", "p"}
    assert text.count(MARKUP) == 2 and "0.6783" in text
    with pytest.raises(InputError, match="no longer holds the run"):
        report.draw()


def test_a_later_run_in_the_folder_is_not_taken_for_this_one(stored):
    report = load_run(stored / "labelled")
    rewrite(stored / "labelled/report.json", lambda report: report["results"][0]["adversarial"].update(ap50=0.9))
    assert "<iframe" not in report._repr_html_()
    with pytest.raises(InputError, match="other results"):
        report.draw()


def test_the_text_form_is_short_and_never_fails(stored):
    report = load_run(stored / "labelled")
    assert "0.6783" in repr(report) and str(stored / "labelled") in repr(report)
    report["results"] *= 500
    report["warnings"].append("masked")
    assert len(str(report).splitlines()) < 40 and "warning: masked" in str(report)
    del report["results"]
    assert repr(report) == repr(dict(report)) and report._repr_html_() is None


def test_rows_are_flat(finished, stored):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(finished.rows())
    assert frame["adversarial_ap50"].tolist() == [row["adversarial"]["ap50"] for row in finished["results"]]
    assert frame["outcomes_vanished"].tolist() == [0, 0, 2, 1]
    report = load_run(stored / "classified")
    first = report["results"][0]
    report["results"].append(first | {"severity": 3, "asr_interval": None, "clean": {"ap50_interval": [0.1, 0.2]}})
    plain, audited = report.rows()
    assert plain.keys() == audited.keys()
    assert all(isinstance(value, str | int | float | None) for value in (*plain.values(), *audited.values()))
    assert ([plain["asr_low"], plain["asr_high"]], plain["severity"]) == (first["asr_interval"], None)
    assert [audited[key] for key in ("row", "severity", "asr_low", "clean_ap50_high")] == [1, 3, None, 0.2]


def test_rows_by_class(stored):
    rows = load_run(stored / "labelled").rows(by_class=True)
    assert {row["class"]: round(row["adversarial_ap50"], 2) for row in rows} == {"car": 0.8, "truck": 0.32, "bus": 0.92}
    assert [row["asr"] for row in load_run(stored / "classified").rows(by_class=True)] == [1, 1, 1]


def test_each_row_draws_its_own_picture_and_boxes(finished):
    weak, strong = (finished.folder / finished["results"][i]["folder"] / "images/two.cells.png" for i in (0, 2))
    left = np.zeros((32, 64), bool)
    left[:17, 16:33] = True
    left[1:16, 17:32] = False
    assert np.array_equal(marked(finished.draw(row=1, text=False), weak), left)
    assert marked(finished.draw("two.cells", row=0, text=False), weak)[24, 48]
    assert marked(finished.draw(row=1), weak).sum() > 2 * left.sum()
    assert not marked(finished.draw(row=0, conf=0.9), weak).any()
    assert not marked(finished.draw("two.cells.png"), strong).any()
    assert finished.draw(truth=True).getpixel((16, 8)) == (255, 255, 255)
    clean = finished.draw(row=3, clean=True, text=False)
    assert np.array_equal(marked(clean, finished.folder.parent / "data/two.cells.png"), left)


def test_a_moved_run_and_a_condition_on_its_own_still_draw(finished, tmp_path):
    moved = load_run(shutil.copytree(finished.folder, tmp_path / "far/away"))
    assert moved.draw(row=1, clean=True) == finished.draw(row=1, clean=True)
    alone = load_run(shutil.copytree(finished.folder / finished["results"][3]["folder"], tmp_path / "alone"))
    assert alone.draw(row=1, conf=0) == finished.draw(row=3, conf=0)
    rewrite(moved.folder / "report.json", lambda report: [row.pop("files") for row in report["results"]])
    assert load_run(moved.folder).draw(row=1) == finished.draw(row=1) != finished.draw(row=0)


def test_a_victim_that_has_its_own_worst_image_is_drawn_on_it(finished, tmp_path):
    report = load_run(shutil.copytree(finished.folder, tmp_path / "run"))
    (own := report.folder / report["results"][1]["files"] / "images").mkdir()
    Image.fromarray(255 - PICTURE).save(own / "two.cells.png")
    assert np.array_equal(report.draw(row=1, conf=1), 255 - PICTURE)
    assert report.draw(row=0) == finished.draw(row=0)


def test_rows_without_images_are_passed_over_or_refused(finished):
    report = copy.deepcopy(finished)
    report["results"][2]["files"] = report["results"][3]["files"] = None
    assert report.draw() == finished.draw(row=0)
    with pytest.raises(InputError, match="no images for row 3, only for the rows 0, 1"):
        report.draw(row=-1)
    for wrong, cause in (({"image": "two.cell"}, "did you mean"), ({"image": 1}, "0 to 0"), ({"row": 4}, "0 to 3")):
        with pytest.raises(InputError, match=cause):
            report.draw(**wrong)


def test_an_oriented_box_is_drawn_turned(stored):
    diamond = {"image_id": "f0", "category_id": 4, "bbox": [70, 70, 60, 60], "score": 0.9}
    diamond["oriented"] = [100, 100, 30 * 2**0.5, 30 * 2**0.5, np.pi / 4]
    (stored / "labelled/adversarial.json").write_text(json.dumps([diamond]))
    ys, xs = marked(load_run(stored / "labelled").draw(text=False), stored / "labelled/images/f0.png").nonzero()
    assert len(xs) == 120 and set(abs(xs - 100) + abs(ys - 100)) == {30}


def test_the_first_releases_detections_are_drawn(stored):
    report = load_run(stored / "labelled")
    assert marked(report.draw("f0", text=False), stored / "labelled/images/f0.png")[165, 240]
    assert 0 < marked(report.draw(1, clean=True), stored / "drone/images/f1.jpg").mean() < 0.3
    shutil.rmtree(stored / "drone")
    with pytest.raises(InputError, match=r"clean picture of f1 is not to be had.*f1\.jpg"):
        report.draw(1, clean=True)
    (stored / "labelled/ground_truth.json").unlink()  # as on data without labels
    assert marked(report.draw("f0", text=False), stored / "labelled/images/f0.png")[165, 240]


def test_a_chip_is_drawn_with_its_verdict(stored, monkeypatch):
    report = load_run(stored / "classified")
    attacked = np.asarray(report.draw("disc/000"))
    assert np.array_equal(attacked[:300:3, :300:3], read_picture(stored / "classified/images/disc/000.png"))
    assert attacked[-1, -1].tolist() == [139, 0, 0] and attacked[300:, :, 2].max() > 200
    with pytest.raises(InputError, match="not to be had"):
        report.draw(1, clean=True)
    monkeypatch.chdir(stored)  # the run names its data by a relative path
    clean = np.asarray(report.draw(1, clean=True))
    assert clean[-1, -1].tolist() == [0, 100, 0] and change(clean[:300], attacked[:300]).max() == report["linf"]


@pytest.fixture(scope="module")
def attacker():
    return Attacker(CELLS, attack="vanishing", steps=2)


@pytest.fixture(scope="module")
def expected(attacker):
    (attacked,) = attacker([PICTURE])
    assert [(rows[:, 4] > 0.5).sum() for rows in attacker.predict([PICTURE, attacked])] == [2, 0]
    return attacked


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        Image.fromarray,
        lambda picture: picture / 255,
        lambda picture: torch.from_numpy(picture).permute(2, 0, 1),
        lambda picture: (torch.from_numpy(picture).permute(2, 0, 1) / 255).requires_grad_(),
    ],
)
def test_a_picture_comes_back_in_its_form(attacker, expected, form):
    given, wanted = form(PICTURE), form(expected)
    for result in (attacker(given), attacker([PICTURE[:16], given])[1], *attacker(each for each in [given])):
        assert (type(result), getattr(result, "dtype", None)) == (type(given), getattr(given, "dtype", None))
        assert np.allclose(result, wanted.detach() if torch.is_tensor(wanted) else wanted, atol=1e-6)
    assert np.array_equal(attacker.predict(given), attacker.predict([PICTURE])[0])
    assert np.array_equal(attacker.detect(given).rows(), attacker.predict(given))


def test_batches(attacker, expected):
    assert np.array_equal(attacker(torch.stack([TENSOR] * 2)).permute(0, 2, 3, 1), [expected] * 2)
    assert isinstance(listed := attacker(np.stack([PICTURE] * 2)), list) and np.array_equal(listed, [expected] * 2)
    assert len(attacker.predict(TENSOR[None])) == 1
    assert attacker([]) == [] and attacker(TENSOR[None][:0]).shape == (0, 3, 32, 64)


def test_files_and_pil_images_are_turned_upright(attacker, expected, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path := tmp_path / "turned.png", exif=exif)
    with Image.open(path) as image:
        assert all(np.array_equal(result, expected) for result in attacker([path, str(path), image]))
        assert image.size == (32, 64) and not attacker(image).getexif()


def test_grey_and_every_mode(attacker, tmp_path):
    grey = PICTURE[..., 0]
    wanted = attacker(np.dstack([grey] * 3))
    images = [Image.fromarray(grey).convert(mode) for mode in ("L", "LA", "P", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV")]
    images += [images[1].convert("La"), Image.fromarray(grey * np.uint16(257)), Image.fromarray(grey / np.float32(255))]
    assert all(np.array_equal(result, wanted) for result in attacker([grey, grey[..., None], *images]))
    assert np.array_equal(attacker(TENSOR[:1]).permute(1, 2, 0), wanted)
    twelve_bit = Image.fromarray(grey * np.uint16(16))
    with pytest.raises(InputError, match="what value means white"):
        attacker(twelve_bit)
    assert np.array_equal(Attacker(CELLS, attack="vanishing", steps=2, full_scale=4095)(twelve_bit), wanted)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 0.002), (torch.float16, 0.13), (torch.bfloat16, 1)])
def test_budget_and_mask_hold_against_floats_between_the_levels(dtype, rounding):
    image = torch.rand(3, 32, 64, generator=torch.Generator().manual_seed(0))
    image[:, 0], image[:, 1], image[:, 2] = 0.5, 0, 1  # a tie, and both ends
    image, mask = image.to(dtype), torch.arange(64).expand(32, 64) < 40
    attacker = Attacker(CELLS, attack="noise", eps=2 / 255)
    attacked = attacker(image, mask)
    assert attacked.dtype == dtype and attacked.min() >= 0 and attacked.max() <= 1
    assert 1.99 < (attacked.double() - image).abs().max() * 255 <= 2 + rounding
    assert torch.equal(attacked[..., 40:], image[..., 40:])
    levels = [(each.double() * 255).round().byte() for each in (image, attacked)]
    assert torch.equal(attacker(levels[0], mask), levels[1])


def test_masks_in_every_form(tmp_path):
    attacker, mask = Attacker(CELLS, attack="noise"), np.arange(64) < np.arange(32)[:, None]
    Image.fromarray(mask).save(path := tmp_path / "mask.png")
    tensor = torch.from_numpy(mask)
    forms = [mask, mask[..., None] * 255, tensor, tensor[None].float(), Image.fromarray(mask), path]
    results = [attacker(PICTURE, form) for form in forms] + attacker([PICTURE] * 7, [*forms, mask.tolist()])
    results += attacker([PICTURE] * 2, torch.stack([tensor] * 2)) + attacker([PICTURE], tensor[None, None])
    assert all(np.array_equal(change(PICTURE, result).any(2), mask) for result in results)
    with pytest.raises(InputError, match=r"mask 0 is \(64, 32\)"):
        attacker(PICTURE, mask.T)
    with pytest.raises(InputError, match="not 1 for 2"):
        attacker([PICTURE] * 2, mask)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((TENSOR / 255 - 0.45) / 0.22, "normalisation"),
        (TENSOR.float(), "divide by 255"),
        ([PICTURE, PICTURE * 1.0], "picture 1 .* divide by 255"),
        (TENSOR * float("nan"), "not finite"),
        (TENSOR.long(), "int64"),
        (PICTURE.astype(np.uint16), "uint16"),
        (TENSOR.numpy(), "channels to the end"),
        (torch.from_numpy(PICTURE), "channels to the front"),
        (np.zeros((8, 8, 4), np.uint8), "fourth channel"),
        (PICTURE[:0], "shape"),
        ([TENSOR[None]], "shape"),
        (PICTURE.tolist(), "is a list"),
        (None, "NoneType"),
        ("absent.png", "absent.png"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(attacker, given, cause):
    for method in (attacker, attacker.predict):
        with pytest.raises(InputError, match=cause):
            method(given)
