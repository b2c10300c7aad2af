"""The layers of the package, read from its imports, those inside functions included."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.conftest import ROOT
from tests.detection.families import FRAMEWORKS, frameworks_imported_by

LEAVES = {"errors", "settings"}
BELOW = {
    "errors": set(),
    "settings": set(),
    "runtime": set(),
    "core": set(),
    "data": {"core"},
    "detection": {"core", "data"},
    "classification": {"core", "data"},
    "runs": {"core", "data", "detection", "classification", "runtime"},
    "analysis": {"core", "data", "detection", "runs"},
    "reports": {"core", "data", "runs", "analysis"},
}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in (ROOT / "detattack").rglob("*.py")
}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in SOURCES else node.module


IMPORTS = {name: set(imported_by(tree)) for name, tree in SOURCES.items() if name != "detattack"}
OURS = {name: {other for other in imports if other.startswith("detattack.")} for name, imports in IMPORTS.items()}


def test_imports_run_downwards_so_only_entry_points_see_the_flat_options():
    for name, imports in OURS.items():
        if (layer := name.split(".")[1]) in BELOW:
            assert {other.split(".")[1] for other in imports} <= {layer, *LEAVES, *BELOW[layer]}, name


def test_no_imports_run_in_a_circle():
    assert len(list(TopologicalSorter(OURS).static_order())) >= len(OURS)


def test_an_adapter_knows_no_attack_and_an_objective_no_framework():
    for name, imports in IMPORTS.items():
        if name.startswith("detattack.detection.adapters"):
            assert all(".adapters" in other for other in imports if other.startswith("detattack.detection")), name
        elif name.split(".")[1] in BELOW:
            assert not {other.partition(".")[0] for other in imports} & FRAMEWORKS, name


def test_analysis_and_reports_reach_no_model():
    for name in (name for name in OURS if name.split(".")[1] in ("analysis", "reports")):
        reached, pending = set(), [name]
        while pending:
            pending += (new := OURS[pending.pop()] - reached)
            reached |= new
        assert not [other for other in reached if ".adapters" in other or other.endswith((".zoo", "task"))], name


def test_hardening_sees_typed_settings_and_no_flat_options():
    for name in (name for name in OURS if name.startswith("detattack.hardening")):
        assert not OURS[name] & {"detattack.options", "detattack.resolving", "detattack.api"}, name


@pytest.mark.parametrize("framework", ["yolo", "mmdet"])
def test_a_user_of_one_framework_imports_no_other(framework):
    own = {"yolo": {"ultralytics"}, "mmdet": {"mmdet", "mmengine", "mmcv"}}[framework]
    its_own_imports = {"transformers"} if framework == "mmdet" else set()
    loaded = frameworks_imported_by(f"import detattack.api, detattack.detection.adapters.{framework}.loading")
    assert loaded - its_own_imports == own
