"""Recipes whose variants serve a file."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import ggufs
from woqtool.gate.launch import SUPERVISOR, Command

RELAY = Path(__file__).with_name("relay.py")
KEY = "sk-not-for-reports"
EVAL = {
    "tasks": ["chat_fidelity", "long_fidelity"],
    "limit": 4,
    "context": {"chat_fidelity": 128, "long_fidelity": 256},
}
GATES = [{"metric": "chat_fidelity.kl", "max": 0.5}]
FILE = {"name": "file", "gguf_type": "Q4_0", "engine": "torch"}


def relay(server, limit=1000, *more):
    return shlex.join(
        [sys.executable, "-S", str(RELAY), "{port}", server.url.removesuffix("/v1"), "{file}", str(limit), *more]
    )


def have_ended(pids):
    return all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in pids)


def test_a_launched_server_is_audited_scored_locked_and_ended(woq, recipe, deployed, chatty):
    variants = [{"name": "live", "serves": "file", "launch": relay(deployed)}, FILE]
    path = recipe(model=str(chatty), variants=variants, eval=EVAL, gates=GATES)
    woq("run", path).fails(2, "--allow-code")
    result = woq("run", path, "--allow-code", "--update-lock", "--json")
    live, file = result.json["variants"]
    assert (
        result.code == 0 and live["audited"] and live["serves"] == "file" and live["checkpoint"] == file["checkpoint"]
    )
    assert live["runtime"]["engine_version"] == "1.2.3" and live["runtime"]["on_policy"]
    assert (file["tested"]["long_fidelity"]["longest"], file["tested"]["chat_fidelity"]["longest"] <= 128) == (
        256,
        True,
    )
    assert "1.2.3" in Path("woq-report/report.md").read_text()
    assert have_ended(json.loads(Path("relay.json").read_text())["pids"])

    deployed.system = "You are a pirate, and talk like one."  # An earlier run's answers would hide this.
    result = woq("run", path, "--allow-code", "--json")
    live = result.json["variants"][0]
    assert result.code == 1 and "not faithful to file" in result.json["summary"]["why"][0]
    assert ("chat_fidelity.kl", "lock", False) in [(x["metric"], x["rule"], x["passed"]) for x in live["checks"]]


def test_a_server_that_dies_shows_its_log_without_keys(woq, recipe, deployed, chatty, monkeypatch):
    monkeypatch.setenv("WOQ_TARGET_API_KEY", KEY)
    awkward = Path(shutil.copy(chatty.with_suffix(".gguf"), "é $(a); 'b'.gguf")).absolute()
    launch = relay(deployed, 3, KEY, "--api-key", "another-long-key")
    variants = [{"serves": awkward.name, "launch": launch}]
    result = woq("run", recipe(model=str(chatty), variants=variants, eval=EVAL, gates=GATES), "--allow-code", "--json")
    assert result.code == 3 and "out of memory" in result.err and "status 7" in result.json["variants"][0]["reason"]
    written = result.out + result.err + "".join(file.read_text() for file in Path("woq-report").glob("report.*"))
    assert KEY not in written and "another-long-key" not in written
    facts = json.loads(Path("relay.json").read_text())
    assert (facts["file"], facts["key"]) == (str(awkward), None) and have_ended(facts["pids"])


def test_a_server_that_never_answers_is_ended(woq, recipe, chatty):
    launch = "sh -c 'echo $$ > pid; echo loading {port}; exec sleep 600'"
    variants = [{"serves": str(chatty.with_suffix(".gguf")), "launch": launch, "launch_timeout": 1}]
    result = woq("run", recipe(model=str(chatty), variants=variants, eval=EVAL, gates=GATES), "--allow-code")
    assert result.code == 3 and "launch_timeout" in result.out and have_ended([int(Path("pid").read_text())])


def test_the_server_ends_even_if_woq_is_killed():
    supervised = [sys.executable, str(SUPERVISOR), "sh", "-c", "(setsid sleep 600 & echo $!); sleep 600"]
    program = f"import subprocess; subprocess.Popen({supervised}, stdin=-1, start_new_session=True).wait()"
    with subprocess.Popen([sys.executable, "-S", "-c", program], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
        parent.stdout.read()  # The pipe closes when the last process that holds it has ended.
    while not have_ended([pid]):
        time.sleep(0.01)
    assert have_ended([pid])


def test_a_faithful_server_of_a_faulty_file_fails(woq, recipe, deployed, chatty):
    ggufs.rewrite(chatty.with_suffix(".gguf"), "other.gguf", {"general.sampling.temp": 5.0})
    variants = [{"checkpoint": deployed.url, "serves": "other.gguf"}]
    result = woq("run", recipe(model=str(chatty), variants=variants, eval=EVAL, gates=GATES), "--json")
    assert result.code == 1 and [x["layer"] for x in result.json["variants"][0]["findings"]] == [
        "general.sampling.temp"
    ]


@pytest.mark.parametrize(
    ("variant", "phrase"),
    [
        ({"serves": "file"}, "add `launch`"),
        ({"launch": "a {port}"}, "add `serves`"),
        ({"serves": "fiel", "launch": "a {port}"}, "nearest variant is file"),
        ({"serves": "live", "launch": "a {port}"}, "neither"),
        ({"serves": "file", "launch": "a"}, "{port}"),
        ({"serves": "file", "launch": "a {port} && b"}, "no shell"),
        ({"serves": "file", "launch": "a '{port}"}, "quotes"),
        ({"serves": "file", "launch": "a {port}", "checkpoint": "http://127.0.0.1:1"}, "Keep one"),
        ({"serves": "file", "launch": "a {port}", "bits": 4}, "as it is"),
    ],
)
def test_mistakes_are_told_with_their_line(woq, recipe, variant, phrase):
    woq("run", recipe(variants=[FILE, {"name": "live"} | variant]), "--allow-code", "--check").fails(
        2, phrase, "recipe.yaml:1"
    )


def test_a_context_for_an_absent_task_and_an_absent_program_are_told(woq, recipe):
    woq("run", recipe(eval={"tasks": "fidelity", "context": {"long_fidelity": 99}})).fails(2, "not among the tasks")
    path = recipe(variants=[FILE, {"serves": "file", "launch": "no-such-server {port}"}])
    assert "no-such-server" in woq("run", path, "--allow-code", "--check", "--json").json["missing"][0]


def test_a_key_within_a_script_or_the_environment_is_redacted(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    command = Command.parse("sh -c 'serve --port {port} --api-key sk-0123456789'", Path())
    assert command.without_secrets("got sk-0123456789, hf_0123456789") == "got [the key], [the key]"


def test_a_path_stays_one_word_in_a_shells_script():
    path = "a b'; touch hit; '$(touch hit).gguf"
    command = Command.parse("""NAME={file} sh -c 'printf "%s|%s|" {file} "$NAME" # {port}'""", Path())
    arguments, environment = command.filled({"file": path, "port": 1})
    assert subprocess.check_output(arguments, env=environment, text=True) == f"{path}|{path}|"
