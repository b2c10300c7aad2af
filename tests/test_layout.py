import re

from tests.conftest import ROOT

BELOW = {
    "core": set(),
    "data": {"core"},
    "detection": {"core", "data"},
    "classification": {"core", "data"},
    "runs": {"core", "data", "detection", "classification"},
}


def test_imports_run_one_way():
    for package, allowed in BELOW.items():
        for path in (ROOT / "detattack" / package).rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            assert set(re.findall(r"from detattack\.(\w+)", source)) <= {package, "errors", "options", *allowed}, path
            assert "adapters" in path.parts or not re.search(r"(from|import) (ultralytics|mmdet|mmengine)\b", source), (
                path
            )
