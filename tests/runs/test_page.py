import os
import re
import shutil
import subprocess

import pytest

from detattack import Classifier, Model, audit, wrap_module
from detattack.data.images import encode, read_picture
from tests.conftest import SHAPES
from tests.toys import BrightCells, cells_picture

HOSTILE = '<img src=x onerror="document.title=1">&amp;'


@pytest.fixture
def browse(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --window-size=1300,1000" + " --no-sandbox" * (os.geteuid() == 0)

    def show(*actions):
        command = [
            browser,
            *flags.split(),
            f"--user-data-dir={tmp_path}/profile",
            *actions,
            (tmp_path / "run/report.html").as_uri(),
        ]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=90).stdout

    return show


def test_the_detection_page_shows_its_pictures_without_a_network(detect, browse, tmp_path):
    report = detect(eps="2/255,8/255", limit=4, steps=3)
    page = browse("--dump-dom")
    assert f'id="drop">{1 - report["adversarial"]["ap50"] / report["clean"]["ap50"]:.1%}<' in page
    for heading in ("Most damaged", "Least damaged", "By class", "confidence threshold", "Robustness curve"):
        assert heading in page
    assert {link[:11] for link in re.findall(r'(?:href|src)="([^"]*)', page)} == {"data:image/"}
    browse("--window-size=1300,3200", f"--screenshot={tmp_path}/shot.png")
    assert (read_picture(tmp_path / "shot.png").max(2) < 180).mean() > 0.2  # the scenes, on a white page


def test_names_stay_text_and_heat_maps_appear(classify, networks, chips, browse, tmp_path):
    data = shutil.copytree(chips, tmp_path / "chips")
    (data / "bar").rename(data / HOSTILE)
    models = [Classifier(network, [HOSTILE, *SHAPES[1:]]) for network in networks]
    classify(model=models, data=data, surrogates="each", target="all", per_class=1, steps=4)
    page = browse("--dump-dom")
    assert "<img" not in page
    assert "&lt;img src=x onerror=" in page
    for heading in ("Transfer, margin-pgd", "Success by class", "Confusion matrix"):
        assert heading in page


def test_the_audits_page_opens_with_its_finding_and_prints(browse, tmp_path):
    (tmp_path / "cells").mkdir()
    for level in (133, 140):
        (tmp_path / f"cells/{level}.png").write_bytes(encode(cells_picture((0, 1, 0), (1, 3, 0), level=level)))
    models = [
        Model(wrap_module(BrightCells(gain), [HOSTILE, "b"]), name=name) for gain, name in ((40, HOSTILE), (80, "b"))
    ]
    report = audit(models, tmp_path / "cells", out=tmp_path / "run", quiet=True, min_breaking_point=0)
    page, point = browse("--dump-dom"), report["audit"]["models"][1]["breaking_point"]
    order = ['id="finding"', f"a PSNR of {point['psnr']:.1f} dB", "The gate passed", "Threat model", 'class="band"']
    order += ['id="comparisons"', 'class="objects"', 'id="linf"', 'id="corruptions"', "lost from"]
    assert [page.index(text) for text in order] == sorted(page.index(text) for text in order)
    assert "<img" not in page
    assert {link[:11] for link in re.findall(r'(?:href|src)="([^"]*)', page)} == {"data:image/"}
    browse(f"--print-to-pdf={tmp_path}/page.pdf")
    assert 2 <= (tmp_path / "page.pdf").read_bytes().count(b"/Type /Page\n") <= 6


def test_a_page_of_several_conditions_sums_up_all_and_shows_what_auto_tried(classify, browse):
    classify(attack="noise,auto", eps="1/255,0.1", per_class=1)
    page = browse("--dump-dom")
    assert "At worst, under auto at 25/255" in page
    assert "of 4 conditions. The mildest" in page
    assert page.count('class="auto"') == 2
