"""What was released keeps working. The fixtures were written by the released program, and never are again."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import yaml

import woqtool
from tests import surface
from woqtool.bench import limits

FIXTURES = Path(__file__).parent / "fixtures"


def test_commands_flags_json_keys_signatures_and_result_types(monkeypatch):
    monkeypatch.setattr(limits, "uncached_bytes", lambda: 1 << 22)
    released = {line for path in FIXTURES.glob("*surface.txt") for line in path.read_text().splitlines()}
    assert sorted(released - surface.describe()) == []


@pytest.fixture
def stored():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def drift(lock):
    Path(lock).write_text(Path(lock).read_text().replace("high: ", "high: -"))


def test_a_recipe_and_a_lock_of_version_1(woq, stored):
    """Its checkpoint has no source to be audited against, so it needs the upgrade step to exit 0."""
    result = woq("run", "v1.yaml", "--json")
    assert result.code == 1 and "add `undecided: warn`" in result.json["summary"]["why"][0]
    for variant in result.json["variants"]:
        assert {check["rule"] for check in variant["checks"] if check["passed"]} >= {"max", "lock"}
    Path("v1.yaml").write_text(Path("v1.yaml").read_text() + "undecided: warn\n")
    assert woq("run", "v1.yaml").code == 0
    drift("v1.lock")
    assert woq("run", "v1.yaml").code == 1


def test_a_recipe_and_a_lock_of_version_2(woq, stored):
    result = woq("run", "v2.yaml", "--json")
    assert (result.code, result.json["summary"]["decision"]) == (0, "Ship")
    locked = yaml.safe_load(Path("v2.lock").read_text())
    for variant in result.json["variants"]:
        held = {check["metric"] for check in variant["checks"] if check["rule"] == "lock"}
        assert variant["audited"] and held == locked["variants"][variant["name"]].keys()
        assert variant["checkpoint"] == locked["exact"][variant["name"]]["checkpoint"]
    assert result.json["variants"][0]["changed"] == []
    drift("v2.lock")
    assert woq("run", "v2.yaml").code == 1


def test_a_gguf_with_its_record(woq, stored):
    reader = gguf.GGUFReader("v2.gguf")
    record, found = json.loads(reader.fields["woq"].contents()), woq("inspect", "v2.gguf", "--verify", "--json")
    assert found.code == 0 and found.json["has_checksums"]
    assert (found.json["source"], found.json["settings"]) == (record["source"], record["settings"])
    damaged = bytearray(Path("v2.gguf").read_bytes())
    damaged[reader.tensors[-1].data_offset + 2] ^= 1
    Path("damaged.gguf").write_bytes(damaged)
    assert woq("inspect", "damaged.gguf", "--verify").code == 1


def test_the_old_spelling_of_a_float_head_gives_its_upgrade_step(llama):
    with pytest.raises(woqtool.InputError, match='head_bits="none"'):
        woqtool.quantize(llama, head_bits=None)
