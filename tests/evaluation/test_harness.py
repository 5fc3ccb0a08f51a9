import codecs
import json
import shutil

import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import woqtool
from tests import oracles, tiny
from woqtool.data.files import read_records
from woqtool.engines.torch import engine as torch_engine

TASKS = {
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity"}, {"metric": "acc"}],
    },
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": ["a", "the", "something longer"],
        "doc_to_target": "{{text|length % 3}}",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "brier_score"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text * 5}}",
        "metric_list": [{"metric": "byte_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture
def task_folder(tmp_path, passages):
    (folder := tmp_path / "tasks").mkdir()
    data = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    data["dataset_kwargs"] = {"data_files": {"test": str(passages)}, "cache_dir": str(passages.parent / "cache")}
    for name, config in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | config))
    group = {"group": "both", "task": ["last_word", "choices"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


def stock(model, folder, tasks, task_folder, **options):
    manager = TaskManager(include_path=task_folder, include_defaults=False)
    lm = HFLM(model, tokenizer=str(folder), batch_size=1, device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # runs pip
        return lm_eval.simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)["results"]


def assert_same_scores(ours, theirs):
    assert ours.keys() == theirs.keys()
    for task, metrics in ours.items():
        expected = {
            key[:-5]: value for key, value in theirs[task].items() if key.endswith(",none") and "stderr" not in key
        }
        assert expected
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3), task


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize(("family", "bos"), [("llama", True), ("gpt2", False)])
def test_every_request_type_scores_as_stock_lm_eval_does(family, bos, engine, task_folder, tmp_path):
    folder = tiny.save(family, tmp_path / "model", bos=bos)
    path = woqtool.quantize(folder).path
    tasks = ["both", "rolling", "writing"]
    ours = woqtool.evaluate(path, tasks, include_path=task_folder, compute="fp32", limit=10, engine=engine)
    assert_same_scores(
        ours.results, stock(oracles.dequantized_model(folder, path), folder, tasks, task_folder, limit=10)
    )
    assert ours.adds_bos == bos
    assert ours.results["rolling"]["bits_per_byte_stderr"] > 0


def test_chat_and_few_shot_score_as_stock_lm_eval_does(llama, packed, task_folder):
    ours = woqtool.evaluate(
        packed, "last_word", include_path=task_folder, compute="fp32", limit=6, chat=True, num_fewshot=2
    )
    model = oracles.dequantized_model(llama, packed)
    theirs = stock(model, llama, ["last_word"], task_folder, limit=6, apply_chat_template=True, num_fewshot=2)
    assert_same_scores(ours.results, theirs)


def test_the_real_lambada_task_on_a_float_model_resident_or_streamed(woq, llama, passages, task_folder, monkeypatch):
    expected = stock(str(llama), llama, ["last_word"], task_folder)["last_word"]["perplexity,none"]
    arguments = ("eval", llama, "--task", "lambada_openai", "--data", passages, "--json")
    assert woq(*arguments).json["results"]["lambada_openai"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    monkeypatch.setattr(torch_engine, "available_memory", lambda: 1000)
    streamed = woq(*arguments)
    assert "read from disk" in streamed.err
    assert streamed.json["results"]["lambada_openai"]["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_the_json_keys_and_a_baseline(woq, llama, packed, passages, tmp_path, monkeypatch):
    shutil.copy(packed, tmp_path / "packed.safetensors")
    shutil.copy(passages, tmp_path / "LAMBADA_test.jsonl")
    monkeypatch.setenv("WOQ_DATA_DIR", str(tmp_path))
    arguments = ("eval", "--task", "lambada_openai", "--baseline", llama, "--isa", "scalar", "--threads", 1)
    result = woq(*arguments, "--json").json
    scores, baseline = result["results"]["lambada_openai"], result["baseline"]["results"]["lambada_openai"]
    assert scores.keys() == {"acc", "acc_stderr", "perplexity", "perplexity_stderr"}
    assert result["difference"]["lambada_openai"]["perplexity"] == scores["perplexity"] - baseline["perplexity"] != 0
    assert result["runtime"].items() >= {"device": "cpu", "isa": "scalar", "compute": "int8", "threads": 1}.items()
    assert result["passages"] == {"lambada_openai": 24}
    out = woq(*arguments).out
    assert "Difference" in out and "ISA scalar, int8 compute" in out


TEXTS = ["Un café, s'il vous plaît", 'He said "no" twice']
LINES = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("clean.jsonl", LINES.encode()),
        ("mes données.JSONL", codecs.BOM_UTF8 + b"\r\n" + LINES.replace("\n", "\r\n\r\n").encode() + b"\r\n"),
        ("array.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
        ("plain.txt", codecs.BOM_UTF8 + " \r\n\r\n".join(TEXTS).encode()),
        ("table.csv", 'text\r\n"Un café, s\'il vous plaît"\r\n\r\n"He said ""no"" twice"\r\n'.encode()),
    ],
)
def test_files_as_people_save_them_give_the_same_records(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_records(tmp_path / name, "lambada_openai") == [{"text": text} for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "data", "phrases"),
    [
        ("a.jsonl", b'{"text": "a b"}\n\n{"text": oops}', ["Line 3"]),
        ("a.jsonl", b'{"text": "a \\ud800"}', ["Line 1"]),
        ("a.jsonl", b"[" * 100_000, ["not valid JSON"]),
        ("a.jsonl", b'{"sentence": "a b"}', ["Record 1", "sentence"]),
        ("a.jsonl", b'"a b"', ["not a JSON object"]),
        ("a.jsonl", b"\n", ["no data"]),
        ("a.txt", LINES.encode(), [".jsonl"]),
        ("a.txt", "café noir".encode("latin-1"), ["UTF-8"]),
        ("a.txt", "a b".encode("utf-16"), ["UTF-8"]),
        ("a.csv", b"text\na,b\n", ["2 fields"]),
        ("a.parquet", b"text", ["Parquet"]),
    ],
)
def test_bad_data_is_refused_with_its_cause(woq, packed, tmp_path, name, data, phrases):
    (tmp_path / name).write_bytes(data)
    woq("eval", packed, "--task", "lambada_openai", "--data", name).fails(2, name, *phrases)


def test_bad_requests_are_refused(woq, packed, passages):
    lambada = ("eval", packed, "--task", "lambada_openai")
    woq("eval", "--task", "fidelity").fails(2, "packed.safetensors does not exist")
    woq("eval", packed).fails(2, "--task")
    woq("eval", packed, "--task", "lambada_opneai").fails(2, "lambada_openai")
    woq(*lambada).fails(3, "--data lambada_openai=FILE")
    woq(*lambada, "--data", "absent.jsonl").fails(2, "absent.jsonl")
    woq(*lambada, "--data", f"piqa={passages}").fails(2, "piqa")
    woq(*lambada, "--task", "fidelity", "--data", passages).fails(2, "TASK=")
    woq(*lambada, "--limit", 0).fails(2, "--limit")
    woq(*lambada, "--data", passages, "--context", 999).fails(2, "999", "128")
    woq("eval", packed, "--task", "piqa", "--data", passages).fails(2, "piqa", "fields")
    woq("eval", packed, "--task", "humaneval").fails(2, "--allow-code")


def test_the_real_data_files_are_understood(woq, packed, data_dir, monkeypatch):
    assert len(read_records(data_dir / "lambada_test.jsonl", "lambada_openai")) == 5153
    assert len(read_records(data_dir / "wiki.test.raw", "wikitext")) == 62  # as in lm-eval's own copy
    monkeypatch.setenv("WOQ_DATA_DIR", str(data_dir))
    assert (
        woq("eval", packed, "--task", "wikitext", "--limit", 1, "--json").json["results"]["wikitext"]["bits_per_byte"]
        > 1
    )


def test_labels_in_a_table_are_numbers_and_a_wrong_one_is_refused(woq, packed, tmp_path):
    rows = [{"goal": text, "sol1": "yes", "sol2": "no", "label": i % 2} for i, text in enumerate(["Go", "Go"])]
    (tmp_path / "a.csv").write_text("goal,sol1,sol2,label\nGo,yes,no,0\nGo,yes,no,1\n")
    assert woq("eval", packed, "--task", "piqa", "--data", "a.csv", "--json").json["results"]["piqa"]["acc"] == 0.5
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row | {"label": row["label"] + 1}) for row in rows))
    woq("eval", packed, "--task", "piqa", "--data", "a.jsonl").fails(2, "label")


def test_a_task_that_samples_gives_the_same_score_twice(packed, task_folder):
    config = yaml.safe_load((task_folder / "writing.yaml").read_text())
    config["generation_kwargs"] = {"until": ["\n\n"], "max_gen_toks": 12, "do_sample": True, "temperature": 1.0}
    (task_folder / "writing.yaml").write_text(yaml.safe_dump(config))
    result = woqtool.evaluate(packed, "writing", include_path=task_folder, limit=4, baseline=packed)
    assert result.results["writing"]["chrf"] == result.baseline.results["writing"]["chrf"] > 0
