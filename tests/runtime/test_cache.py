"""The compile cache is disposable, and private."""

import os
import sys

import pytest

from tilestep.runtime import cache

ENTRY = cache.Entry(b"code\nwith a line break", {"arena": 3})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def builds(key="key"):
    """Whether the entry was missing. It is then written."""
    if entry := cache.read(key):
        assert entry == ENTRY
    else:
        cache.write(key, ENTRY)
    return not entry


def test_an_entry_is_built_once(folder):
    assert [builds(), builds(), builds("other")] == [True, False, True]
    assert sorted(path.name for path in folder.iterdir()) == ["key.bin", "other.bin"]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"?" + b[41:], lambda b: b * 2])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    builds()
    (folder / "key.bin").write_bytes(damage((folder / "key.bin").read_bytes()))
    assert [builds(), builds()] == [True, False]


def test_an_entry_under_the_wrong_name_is_rebuilt(folder):
    builds("other")
    (folder / "other.bin").rename(folder / "key.bin")
    assert builds()


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file in the folder's place")
    assert [builds(), builds()] == [True, True]
    folder.unlink()
    folder.mkdir(0o500)
    assert builds()


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_a_folder_that_others_can_write_is_not_used(folder, monkeypatch):
    builds()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert [builds(), builds("other")] == [True, True]
    assert not (folder / "other.bin").exists()
    folder.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert builds()


def test_the_oldest_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 7 << 19)
    builds("a file of the user's")
    for age in range(1, 6):
        cache.write(f"{age:032}", cache.Entry(bytes(1 << 20)))
        os.utime(folder / f"{age:032}.bin", (age, age))
    assert sorted(path.stem.lstrip("0") for path in folder.iterdir()) == ["3", "4", "5", "a file of the user's"]


def test_a_second_process_runs_without_the_compiler(folder, python):
    script = "print(works(), 'tilestep.backends.cpu.lower' in sys.modules)"
    assert [python(script), python(script), python(script, TILESTEP_CPU="sse2")] == [
        "True True",
        "True False",
        "True True",
    ]
