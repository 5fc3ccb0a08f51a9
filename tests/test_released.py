"""What was released keeps working. The fixtures were written by the released program, and never are again."""

import shutil
from pathlib import Path

import pytest

from tests import surface
from woqtool.bench import limits

FIXTURES = Path(__file__).parent / "fixtures"


def test_commands_flags_json_keys_signatures_and_result_types(monkeypatch):
    monkeypatch.setattr(limits, "uncached_bytes", lambda: 1 << 22)
    released = set((FIXTURES / "surface.txt").read_text().splitlines())
    assert sorted(released - surface.describe()) == []


@pytest.mark.parametrize("drift", [False, True])
def test_a_recipe_and_a_lock_of_version_1(woq, drift):
    for name in ("v1.yaml", "v1.lock", "v1.jsonl", "v1.safetensors"):
        shutil.copy(FIXTURES / name, name)
    if drift:
        Path("v1.lock").write_text(Path("v1.lock").read_text().replace("high: ", "high: -"))
    result = woq("run", "v1.yaml", "--json")
    assert result.code == int(drift)
    for variant in result.json["variants"]:
        assert {check["rule"] for check in variant["checks"]} >= {"max", "lock"}
