import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from woqtool import _native
from woqtool.cli.main import program
from woqtool.gate.recipe import Recipe
from woqtool.runtime import doctor, hardware

ROOT = Path(__file__).parent.parent
CHART = ROOT / "examples/kubernetes/chart"
SERVED = "claim=models,serve.checkpoint=/data/chat.safetensors"
pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")


def render(*arguments):
    text = subprocess.run(
        ["helm", "template", "gate", CHART, *arguments], capture_output=True, text=True, check=True
    ).stdout
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


def pod(settings):
    return render("--set", settings)["Job"]["spec"]["template"]["spec"]


def labels(settings):
    terms = pod(settings)["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    return [{rule["key"].removeprefix(doctor.LABEL) for rule in term["matchExpressions"]} for term in terms]


def test_it_lints():
    for arguments in ([], ["--set", SERVED]):
        assert subprocess.run(["helm", "lint", "--strict", CHART, *arguments]).returncode == 0


def test_affinity_follows_the_hardware():
    for settings in ("compute=fp32", "compute=auto,isa=scalar,device=cpu"):
        assert "affinity" not in pod(settings)
    assert labels("compute=bf16") == [{"AVX512BF16"}, {"AMXBF16"}]
    assert labels("compute=bf16,isa=avx2") == [{"AVX2", "FMA3", "AVX512BF16"}, {"AVX2", "FMA3", "AMXBF16"}]
    assert labels("device=sycl") == [{"intel.feature.node.kubernetes.io/gpu"}]
    assert pod("device=sycl")["containers"][0]["resources"]["limits"]["gpu.intel.com/i915"] == 1
    for isa in _native.all_isas()[1:]:
        assert labels(f"isa={isa.name}") == [set(hardware.features_of(isa.name)) - set(doctor.UNLABELLED)]


@pytest.mark.parametrize(
    "settings",
    [
        *("isa=avx3", "compute=fp16", "device=gpu", "recipe=text"),
        *("serve.gate=true", "serve.checkpoint=/data/a", "claim=a,serve.checkpoint=a", f"{SERVED},serve.gate=true"),
    ],
)
def test_a_wrong_value_is_refused(settings):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        pod(settings)
    assert "must be" in failure.value.stderr


@pytest.mark.parametrize("name", ["widths", "cross-device"])
def test_the_job_gets_the_same_recipe_with_the_chosen_runtime(name, tmp_path):
    original = ROOT / f"recipes/{name}.yaml"
    (tmp_path / "saved.yaml").write_bytes(("\ufeff---\n" + original.read_text()).replace("\n", "\r\n").encode())
    data = render("--set-file", "recipe=saved.yaml", "--set", "compute=bf16")["ConfigMap"]["data"]
    (tmp_path / "recipe.yaml").write_text(data["recipe.yaml"])
    given, mounted = Recipe(original), Recipe(tmp_path / "recipe.yaml")
    assert [(v.name, v.weights) for v in mounted.variants] == [(v.name, v.weights) for v in given.variants]
    assert (mounted.rules, mounted.eval, mounted.options.compute) == (given.rules, given.eval, "bf16")


def server_options(deployment):
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    return typer.main.get_command(program()).commands["serve"].make_context("serve", container["args"]).params


def test_a_server_is_placed_as_the_job_is_and_reached_by_its_service():
    assert set(render()) == {"ConfigMap", "Job"}
    made = render("--set", f"{SERVED},isa=avx512_vnni,serve.port=9000,serve.args={{--max-sequences,4}}")
    assert set(made) == {"Deployment", "Service"}
    template, service = made["Deployment"]["spec"]["template"], made["Service"]["spec"]
    assert template["spec"]["affinity"] == pod("isa=avx512_vnni")["affinity"]
    assert service["selector"] == template["metadata"]["labels"]
    assert template["spec"]["containers"][0]["ports"] == [
        {"name": service["ports"][0]["targetPort"], "containerPort": 9000}
    ]
    wanted = {"host": "0.0.0.0", "port": 9000, "isa": "avx512_vnni", "max_sequences": 4}
    assert wanted.items() <= server_options(made["Deployment"]).items()


def test_a_gate_comes_before_the_rollout_and_the_file_is_served_as_it_was_scored():
    variants = [
        {"name": "other", "bits": 8},
        {"name": "it", "checkpoint": "/data/chat.safetensors", "kv_dtype": "int8"},
    ]
    recipe = {"model": "m", "variants": variants, "eval": {"tasks": ["fidelity"], "compute": "fp32", "isa": "scalar"}}
    Path("gate.yaml").write_text(yaml.safe_dump(recipe))
    made = render("--set", f"{SERVED},serve.gate=true,isa=avx2", "--set-file", "recipe=gate.yaml")
    job, recipe = (made[kind]["metadata"]["annotations"] for kind in ("Job", "ConfigMap"))
    assert job["helm.sh/hook"] == recipe["helm.sh/hook"] == "pre-install,pre-upgrade"
    assert int(recipe["helm.sh/hook-weight"]) < 0
    assert {"compute": "fp32", "isa": "avx2", "kv_dtype": "int8"}.items() <= server_options(made["Deployment"]).items()


def test_a_served_file_that_was_scored_on_an_isa_must_be_placed_on_it():
    variant = {"name": "it", "checkpoint": "/data/chat.safetensors", "isa": "amx"}
    Path("gate.yaml").write_text(yaml.safe_dump({"model": "m", "variants": [variant], "eval": {"limit": 1}}))
    assert "Deployment" in render("--set", f"{SERVED},serve.gate=true,isa=amx", "--set-file", "recipe=gate.yaml")
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        render("--set", f"{SERVED},serve.gate=true", "--set-file", "recipe=gate.yaml")
    assert "isa=amx" in refusal.value.stderr
