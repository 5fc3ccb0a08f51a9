import codecs
import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from woqtool.base.errors import InputError
from woqtool.gate.recipe import Recipe

ROOT = Path(__file__).parent.parent.parent
SHIPPED = sorted((ROOT / "recipes").glob("*.yaml"))
VALID = """\
model: org/model
quantize:
  group_size: 64
matrix:
  bits: [3, 4]
  scheme: [sym, asym]
eval:
  tasks: [lambada_openai, fidelity]
gates:
  - {metric: lambada_openai.acc, max_drop: 5e-2}
  - {metric: fidelity.kl, where: {scheme: asym}, no_worse_than: {scheme: sym}}
"""
BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        ("group_size", "group-size", ["r.yaml:3: quantize.group-size", "nearest is group_size"]),
        ("gates:", "Gates:", ["r.yaml:9:", "nearest is gates"]),
        ("max_drop", "max_dorp", ["r.yaml:10: gates[0].max_dorp", "nearest is max_drop"]),
        ("tasks", "task", ["r.yaml:8:", "nearest is tasks"]),
        ("[sym, asym]", "[sym, asymm]", ["r.yaml:6: matrix.scheme[1]", "nearest is asym"]),
        ("64", "48", ["r.yaml:3:", "multiple of 32"]),
        ("[3, 4]", "[]", ["r.yaml:5: matrix.bits"]),
        ("[3, 4]", "[4, 4]", ["two variants"]),
        ("  scheme:", "  bits: [2]\n  scheme:", ["r.yaml:6: matrix.bits", "duplicate", "line 5"]),
        ("5e-2", "5", ["r.yaml:10:", "0.05"]),
        ("max_drop: 5e-2", "max_ratio: 0.9", ["r.yaml:10:", "1.11"]),
        ("5e-2", ".nan", ["r.yaml:10:", "finite"]),
        ("5e-2", "5%", ["r.yaml:10:", "number"]),
        (", max_drop: 5e-2", "", ["r.yaml:10:", "needs one of"]),
        ("max_drop: 5e-2", "max_drop: ", ["r.yaml:10:", "max_drop"]),
        ("where: {scheme: asym}", "where: {bits: 8}", ["r.yaml:11: gates[1].where.bits", "selects no variant"]),
        ("where: {scheme: asym}", "where: {schem: asym}", ["nearest is scheme"]),
        ("where: {scheme: asym}", "where: {scheme: sym}", ["r.yaml:11: gates[1].no_worse_than"]),
        ("lambada_openai.acc", "lambada_openai.accuracy", ["r.yaml:10: gates[0].metric", "lambada_openai.acc."]),
        ("[lambada_openai, fidelity]", "[lambada_openai]", ["r.yaml:11:", "fidelity.kl won't be computed"]),
        ("no_worse_than: {scheme: sym}", "max_ratio: 2", ["KL is 0"]),
        ("model: org/model", "version: 3", ["r.yaml:1: version"]),
        ("model: org/model", "", ["model", "required"]),
        ("  tasks:", "  include_path: .\n  tasks:", ["r.yaml:8:", "--allow-code"]),
        ("  tasks:", "  data: {fidelity: absent.txt}\n  tasks:", ["r.yaml:8: eval.data", "absent.txt"]),
        ("eval:", "variants: [{checkpoint: absent.safetensors}]\neval:", ["r.yaml:7: variants[0].checkpoint"]),
        ("  group_size", "\tgroup_size", ["r.yaml:3:", "tabs"]),
        ("org/model", "!!python/object/apply:os.mkdir [ran]", ["r.yaml:1:", "not allowed"]),
        ("org/model", "[" * 5000, ["limit of 16 levels"]),
        ("org/model", "&a [*a]", ["limit"]),
        ("model: org/model", BOMB, ["limit"]),
        ("org/model", "x\n#" + "x" * 10**6, ["limit"]),
        ("[3, 4]", f"[3, 4]\n  threads: {list(range(1, 100))}", ["396 variants", "limit is 256"]),
        (VALID[VALID.index("gates") :], "", ["neither gates nor a lock"]),
        (VALID, "", ["mapping"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_in_a_recipe_is_placed_before_any_work(woq, tmp_path, old, new, phrases):
    assert old in VALID
    (tmp_path / "r.yaml").write_text(VALID.replace(old, new))
    woq("run", "r.yaml").fails(2, *phrases)
    assert {path.name for path in tmp_path.iterdir()} <= {"r.yaml", ".cache"}


def test_each_variant_is_held_to_the_peer_most_like_it(tmp_path):
    (path := tmp_path / "r.yaml").write_text(VALID)
    assert [(rule.variant, rule.peer) for rule in Recipe(path).rules if rule.peer] == [
        ("bits=3,scheme=asym", "bits=3,scheme=sym"),
        ("bits=4,scheme=asym", "bits=4,scheme=sym"),
    ]


@pytest.mark.parametrize(("methods", "is_told"), [("[rtn, quick]", True), ("[quick, gptq]", False)])
def test_an_option_that_no_variant_reads_is_told(tmp_path, caplog, methods, is_told):
    text = VALID.replace("  group_size: 64", "  samples: 4").replace("matrix:", f"matrix:\n  method: {methods}")
    (path := tmp_path / "r.yaml").write_text(text)
    Recipe(path)
    assert ("No variant's method uses samples" in caplog.text) == is_told


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + VALID.replace("\n", " \r\n\r\n").encode(),
        VALID.encode("utf-16"),
        VALID.replace("[sym, asym]", "[SYM, Asym]").encode(),
        VALID.replace("  group_size: 64", "  <<: {group_size: 32}\n  group_size: 64").encode(),
    ],
    ids=["windows", "utf-16", "case", "merge"],
)
def test_a_recipe_as_people_save_it_means_the_same(tmp_path, data):
    (tmp_path / "clean.yaml").write_text(VALID)
    (tmp_path / "ma recette é.yml").write_bytes(data)
    clean, saved = Recipe(tmp_path / "clean.yaml"), Recipe(tmp_path / "ma recette é.yml")
    assert (saved.variants, saved.rules) == (clean.variants, clean.rules)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.data(),
    st.sampled_from(
        ["", "[]", "{}", "null", "true", "-1", "1.5", "x", "[[1]]", "{a: b}", "*a", "? ", "'", "2020-13-45", "!!int x"]
    ),
)
def test_any_recipe_is_read_or_refused(tmp_path, data, replacement):
    word = data.draw(st.sampled_from(list(re.finditer(r"[\w./-]+|\[.*?\]|\{[^{]*?\}", VALID))))
    (path := tmp_path / "r.yaml").write_text(VALID[: word.start()] + replacement + VALID[word.end() :])
    try:
        assert Recipe(path).variants
    except InputError as error:
        assert re.search(r"r\.yaml:\d+: ", str(error))


def test_the_schema_that_init_writes_catches_a_typo(woq, tmp_path):
    woq("init")
    shipped = (tmp_path / "recipe.schema.json").read_text()
    with pytest.raises(jsonschema.ValidationError, match="max_dorp"):
        jsonschema.validate(yaml.safe_load(VALID.replace("max_drop", "max_dorp")), json.loads(shipped))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_recipe_is_bundled_and_valid(woq, tmp_path, path):
    assert woq("init", path.stem).code == 0
    assert (tmp_path / path.name).read_text() == path.read_text()
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads((tmp_path / "recipe.schema.json").read_text()))
    assert woq("run", path.name, "--check", "--json", *["--allow-code"] * ("launch:" in path.read_text())).json["valid"]
    assert path.stem in woq("init", "--help").out
    woq("init", path.stem).fails(2, "--force")


def test_check_lists_what_is_missing(woq, tmp_path, recipe):
    (tmp_path / "r.yaml").write_text(VALID)
    model, data = woq("run", "r.yaml", "--check", "--json").json["missing"]
    assert "org/model" in model and "lambada_openai" in data
    assert "Nothing is missing" in woq("run", recipe(), "--check").out
    assert not list(tmp_path.glob(".cache/*/*.safetensors"))


def test_every_peer_that_is_listed_is_compared(recipe):
    variants = [{"name": "new"}, {"name": "a", "bits": 3}, {"name": "b", "bits": 8, "scheme": "sym"}]
    path = recipe(variants=variants, gates=[{"metric": "fidelity.kl", "no_worse_than": {"name": ["a", "b"]}}])
    assert [rule.peer for rule in Recipe(path).rules] == ["a", "b"]
