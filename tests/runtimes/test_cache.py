"""The cache of binaries on disk."""

import os

from anygemm.runtimes import cache
from anygemm.runtimes.cache import cached_binary


def test_a_damaged_binary_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    assert cached_binary(["key"], lambda: b"first") == cached_binary(["key"], lambda: b"second") == b"first"
    [entry] = (tmp_path / "binaries").iterdir()
    for damaged in (entry.read_bytes()[:-1], b""):
        entry.write_bytes(damaged)
        assert cached_binary(["key"], lambda: b"rebuilt") == b"rebuilt"
    assert cached_binary(["other key"], lambda: b"other") == b"other"


def test_an_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cached_binary(["key"], lambda: b"built") == b"built"


def test_the_disk_cache_keeps_its_limit_and_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 17)
    for number in range(40):
        assert cached_binary(["in use"], lambda number=number: bytes([number]) * 8000)[0] == 0
        cached_binary([str(number)], lambda: bytes(8000))
        entries = list((tmp_path / "binaries").iterdir())
        assert sum(entry.stat().st_size for entry in entries) <= 1 << 17
        for entry in entries:  # a minute passes
            os.utime(entry, (entry.stat().st_mtime - 60,) * 2)
    assert cached_binary(["35"], lambda: b"rebuilt") == bytes(8000)
    assert cached_binary(["0"], lambda: b"rebuilt") == b"rebuilt"
