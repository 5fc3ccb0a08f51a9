"""Values in a user's data file reach the model, and the comparison with its answer, as they were typed."""

import csv
import json
from pathlib import Path

import datasets
import lm_eval
import pytest
from hypothesis import given
from hypothesis import strategies as st

from woqtool.base.errors import InputError
from woqtool.calibration.text import open_documents
from woqtool.data.files import Cell, parse_structure, read_records
from woqtool.evaluation import chat_fidelity
from woqtool.evaluation.task_data import task_fields
from woqtool.evaluation.task_index import Tasks

AWKWARD = ["1.50", "1e3", "true", "007", "NA", "null", "NaN", "2024-01-02", "-0", "0", "[1,2]", '{"a":1}', "9" * 25]
WRITES = {"doc_to_text": "Q: {{question}}", "doc_to_target": "answer", "output_type": "generate_until"}


def table(*rows, name="a.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file, delimiter="\t" if name.endswith("tsv") else ",").writerows(rows)
    return Path(name)


def lines(*texts):
    Path("a.jsonl").write_text("\n".join(texts))
    return Path("a.jsonl")


def docs(path, config):
    """The records as lm-eval gets them, through Arrow."""
    return datasets.Dataset.from_dict(task_fields(read_records(path, "task"), config)).to_list()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_cells_stay_as_typed(name):
    for cell in AWKWARD:
        path = table(("question", "answer"), (cell, cell), name=name)
        chat = [{"role": "user", "content": cell}, {"role": "assistant", "content": cell}]
        assert [document.messages for document in open_documents(name)] == [chat]
        assert [[*turn["messages"], turn["reply"]] for turn in chat_fidelity.read(path, None)] == [chat]
        assert docs(path, WRITES) == [{"question": cell, "answer": cell}]
    assert docs(table(("question", "answer"), ("", "1"), ("2", ""), name=name), WRITES) == [
        {"question": "", "answer": "1"},
        {"question": "2", "answer": ""},
    ]


def test_json_values_keep_their_spelling():
    spellings = ["1.50", "1e3", "true", "0", "2", "2.5"]
    path = lines(*(f'{{"question": {text}, "answer": {text}}}' for text in spellings))
    assert [[m["content"] for m in d.messages] for d in open_documents(path.name)] == [[x, x] for x in spellings]
    assert [doc["answer"] for doc in docs(path, WRITES)] == spellings
    for pair in (["2", "2.5"], ["1.50", "2.5"], ['"2024-01-02"', '"2024-01-03"'], ["1", '"one"']):
        path = lines(*(f'{{"question": "?", "answer": {text}, "deep": {{"a": [{text}]}}}}' for text in pair))
        assert [(doc["answer"], *doc["deep"]["a"]) for doc in docs(path, WRITES)] == [(x.strip('"'),) * 2 for x in pair]
    (chat,) = open_documents(lines('{"messages": [{"role": "user", "content": 0}]}').name)
    assert chat.messages[0]["content"] == "0"


def test_a_table_may_hold_conversations_and_tools():
    messages, tools = [{"role": "user", "content": "Hi"}], [{"type": "function"}]
    for spell in (json.dumps, repr):
        table(("prompt", "completion", "tools"), (spell(messages), "1.0", spell(tools)))
        (chat,) = open_documents("a.csv")
        assert (chat.messages, chat.tools) == ([*messages, {"role": "assistant", "content": "1.0"}], tools)


@pytest.mark.parametrize(
    ("target", "choices", "cells", "expected"),
    [
        ("label", "options", ("1", "[1.50, 2]"), (1, ["1.50", "2"])),
        ("label", "{{options}}", ("1.5", "['1.5', 'b']"), ("1.5", ["1.5", "b"])),
        ("label", "options", ("true", '["true", "false"]'), ("true", ["true", "false"])),
        ("label", ["no", "yes"], ("TRUE", "007"), (True, "007")),
        ("label", "{{[options, 'b']}}", ("0", "12"), (0, "12")),
        ("{{label - 1}}", "{{options.text}}", ("2", '{"text": ["a", "b"]}'), (2, {"text": ["a", "b"]})),
        ("{{['1', '2'].index(label)}}", "{{options | list}}", ("2", '["a"]'), ("2", ["a"])),
        ("{{1 if label else 0}}", ["a", "b"], ("false", "x"), (False, "x")),
    ],
)
def test_a_task_gets_the_numbers_and_lists_that_it_needs(target, choices, cells, expected):
    (doc,) = docs(table(("label", "options"), cells), {"doc_to_target": target, "doc_to_choice": choices})
    assert repr((doc["label"], doc["options"])) == repr(expected)


def test_a_task_written_in_python_gets_what_it_can_read():
    tasks = Tasks(["winogrande", "hellaswag"], Path(lm_eval.__file__).parent / "tasks/winogrande")
    row = {"sentence": "It is _.", "option1": "1", "option2": "2", "answer": "2"}
    assert docs(table(row, row.values()), tasks.whole_config("winogrande")) == [row]
    row = {"activity_label": "7", "ctx_a": "a", "ctx_b": "b", "endings": '["c", "d"]', "label": "1"}
    (doc,) = docs(table(row, row.values()), tasks.whole_config("hellaswag"))
    assert (doc["endings"], int(doc["label"]), doc["activity_label"]) == (["c", "d"], 1, "7")


def test_a_space_after_a_separator_is_text_unless_the_header_has_it_too():
    for header, cell in {"question, answer": "1.50", "question,answer": " 1.50"}.items():
        Path("a.csv").write_text(f"{header}\nPrice?, 1.50\n")
        assert read_records(Path("a.csv"), "task") == [{"question": "Price?", "answer": cell}]


def test_an_empty_question_is_named():
    with pytest.raises(InputError, match=r"question \(empty\), answer"):
        list(open_documents(table(("question", "answer"), ("", "b")).name))


def test_an_empty_answer_is_never_skipped_silently(caplog):
    Path("qa.csv").write_text("question,answer\nOne?,1\n,\nTwo?,\n")
    with pytest.raises(InputError, match=r"Record 2 .* empty answer"):
        chat_fidelity.read(Path("qa.csv"), None)
    assert len(list(open_documents("qa.csv"))) == 1 and "empty answer" in caplog.text


def test_a_repeated_column_is_refused():
    with pytest.raises(InputError, match="two columns named answer"):
        read_records(table(("answer", "answer"), ("a", "b")), "task")


@given(st.lists(st.sampled_from(AWKWARD) | st.text("01.e-[],{}:true \\", max_size=8), min_size=1, max_size=4))
def test_any_cell_that_a_task_prints_is_unchanged(cells):
    assert task_fields([{"question": Cell(cell)} for cell in cells], WRITES) == {"question": cells}
    assert all(isinstance(parse_structure(cell), list | dict | None) for cell in cells)
