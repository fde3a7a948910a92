"""Where the command writes: links, pipes, devices, and outputs that fail."""

import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import run_python


def is_export(text):
    return json.loads(text)["format"] == "convengine-selections"


def shell(line, folder):
    command = f'"{sys.executable}" -m convengine {line}'
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("link", ["symbolic", "dangling", "hard"])
def test_an_export_goes_through_a_link(link, run, tmp_path):
    real, name = tmp_path / "real.json", tmp_path / "link.json"
    if link != "dangling":
        real.write_text("old")
        real.chmod(0o640)
    name.hardlink_to(real) if link == "hard" else name.symlink_to(real.name)
    run("cache", "export", name)
    assert is_export(real.read_text())
    assert (name.samefile(real), name.is_symlink()) == (True, link != "hard")
    assert link == "dangling" or stat.S_IMODE(real.stat().st_mode) == 0o640
    assert sorted(tmp_path.iterdir()) == [name, real]


def test_an_export_goes_into_a_pipe(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with open(reader) as file:
        run("cache", "export", pipe)
        assert pipe.is_fifo()
        assert is_export(file.read())


def test_an_export_to_standard_output_by_name_is_nothing_but_the_export(tmp_path):
    (tmp_path / "log").write_text("before\n")
    # What /dev/stdout is. Under root, a fault here would replace the system's own link.
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    assert shell("cache export stdout >> log", tmp_path).returncode == 0
    assert is_export((tmp_path / "log").read_text().removeprefix("before\n"))
    assert (tmp_path / "log").read_text().startswith("before\n")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_link_lets_an_export_overwrite_the_selection_file(link, run, store, tmp_path):
    run("explain", "conv x=1x1x4 w=1x1x1")
    before = store.read_bytes()
    link(store, tmp_path / "link")
    assert "the selection file itself" in run("cache", "export", tmp_path / "link", status=2)
    assert store.read_bytes() == before


def test_an_export_that_fails_halfway_leaves_the_old_one(tmp_path):
    (tmp_path / "real.json").write_text("old")
    (tmp_path / "link.json").symlink_to("real.json")
    code = """
        import resource, sys
        from convengine.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        sys.exit(main(["cache", "export", sys.argv[1]]))
    """
    run_python(code, tmp_path / "link.json", status=2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "real.json": "old",
        "link.json": "old",
    }


@pytest.mark.long
def test_an_output_that_cannot_be_written_gives_one_line_and_status_2(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    lines = [f"cache export {target}" for target in (".", "/", "file/x.json", "loop", "x" * 300)]
    lines += [
        f"{words} > /dev/full" for words in ("cache export", "cache list", "cache list --json", "--help")
    ]
    lines += ["cache list >&-"]
    with ThreadPoolExecutor(2) as pool:
        for line, done in zip(lines, pool.map(lambda line: shell(line, tmp_path), lines), strict=True):
            assert (done.returncode, done.stderr.count("\n")) == (2, 1), (line, done.stderr)
            assert "cannot be written" in done.stderr


@pytest.mark.parametrize(("name", "redirection"), [("/dev/fd/3", "3>>log"), ("/proc/self/fd/2", "2>>log")])
def test_an_export_to_an_open_file_keeps_what_that_holds(name, redirection, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    assert shell(f"cache export {name} {redirection}", tmp_path).returncode == 0
    first, _, rest = (tmp_path / "log").read_text().partition("\n")
    assert (first, is_export(rest)) == ("earlier", True)


def test_an_export_keeps_the_files_group(run, tmp_path, monkeypatch):
    (path := tmp_path / "shared.json").write_text("old")
    before = path.stat().st_ino
    monkeypatch.setattr(os, "getegid", lambda: path.stat().st_gid + 1)
    run("cache", "export", path)
    assert (path.stat().st_ino, is_export(path.read_text())) == (before, True)
