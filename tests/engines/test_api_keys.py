import pytest
from hypothesis import given
from hypothesis import strategies as st

from woqtool.base.errors import InputError
from woqtool.engines.remote.api_keys import key_digest, key_for, key_with_digest

VARIABLE, FIRST, SECOND = "WOQ_TARGET_API_KEY", "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"
KEYS = st.text("aZ09+/=_.-", min_size=8).map("sk-{}".format)


@given(KEYS, KEYS, st.sampled_from([" ", "\n", "\r\n", " \t"]))
def test_each_server_gets_the_key_of_its_own_pair(first, second, space):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, f"{space}http://127.0.0.1:1={first}{space}{SECOND}/={second}{space}")
        assert [key_for(url, [FIRST, SECOND]) for url in (FIRST, SECOND)] == [first, second]
        assert key_for("https://127.0.0.1:1/v1") == key_for("http://127.0.0.1:1/other/v1") == ""


@given(KEYS, st.sampled_from(["{a}={k},{b}={k}", "{a}={k} {k}", "{a} {k}", "{k}={a}", "{a}={k}é"]))
def test_a_malformed_variable_is_refused_and_never_quoted(key, form):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=VARIABLE) as error:
        patch.setenv(VARIABLE, form.format(a=FIRST, b=SECOND, k=key))
        key_for(FIRST)
    assert key not in str(error.value)


def test_a_bare_key_is_for_a_run_with_one_server(monkeypatch):
    monkeypatch.setenv(VARIABLE, " secret\n")
    assert key_for(FIRST, ["model.gguf", None, "http://127.0.0.1:1/"]) == "secret"
    assert key_for(FIRST, [FIRST, SECOND]) == ""


def test_a_node_sends_its_key_only_if_it_is_the_runs(monkeypatch):
    monkeypatch.setenv(VARIABLE, "of-the-node")
    assert key_with_digest(key_digest("of-the-node", "run"), "run", FIRST) == "of-the-node"
    assert key_with_digest(key_digest("", "run"), "run", FIRST) == ""
    with pytest.raises(InputError, match="each node"):
        key_with_digest(key_digest("of-the-run", "run"), "run", FIRST)
