import ast

import pytest

from drillyard.storage.syntax import SyntaxMemo


def read_in_a_new_process(home, path):
    memo = SyntaxMemo()
    memo.keep_in(home)
    syntax = memo.of("drillyard.a", path)
    memo.save()
    return syntax


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "a.py").write_text("from .b import X")
    return path


def test_a_file_is_parsed_again_only_when_its_bytes_change(tmp_path, source, monkeypatch):
    first = read_in_a_new_process(tmp_path, source)
    with monkeypatch.context() as patch:
        patch.setattr(ast, "dump", None)
        assert read_in_a_new_process(tmp_path, source) == first
    source.write_text("from .c import X")
    second = read_in_a_new_process(tmp_path, source)
    assert (first.imports, second.imports) == ([(".b", "X")], [(".c", "X")]) and first.digest != second.digest


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"drillyard.a": {}}'])
def test_a_damaged_memo_changes_nothing(tmp_path, source, damage):
    first = read_in_a_new_process(tmp_path, source)
    (tmp_path / "syntax.json").write_bytes(damage)
    assert read_in_a_new_process(tmp_path, source) == first


def test_the_memo_makes_no_home(tmp_path, source):
    read_in_a_new_process(tmp_path / "home", source)
    assert not (tmp_path / "home").exists()
