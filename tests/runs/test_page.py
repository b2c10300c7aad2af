import os
import re
import shutil
import subprocess

import pytest

from detattack import Classifier
from detattack.data.images import read_picture
from tests.conftest import SHAPES

HOSTILE = '<img src=x onerror="document.title=1">&amp;'


@pytest.fixture
def browse(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --window-size=1300,1000" + " --no-sandbox" * (os.geteuid() == 0)

    def show(action):
        command = [
            browser,
            *flags.split(),
            f"--user-data-dir={tmp_path}/profile",
            action,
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
    browse(f"--screenshot={tmp_path}/shot.png")
    assert (read_picture(tmp_path / "shot.png").max(2) < 180).mean() > 0.2  # the scenes, on a white page


def test_names_stay_text_and_heat_maps_appear(classify, networks, chips, browse, tmp_path):
    data = shutil.copytree(chips, tmp_path / "chips")
    (data / "bar").rename(data / HOSTILE)
    models = [Classifier(network, [HOSTILE, *SHAPES[1:]]) for network in networks]
    classify(model=models, data=data, surrogates="each", target="all", per_class=1, steps=4)
    page = browse("--dump-dom")
    assert "<img" not in page
    assert "&lt;img src=x onerror=" in page
    for heading in ("Transfer, pgd", "Success by class", "Confusion matrix"):
        assert heading in page
