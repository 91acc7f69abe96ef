"""What a run must not leave behind, wait for, or send to a terminal."""

import io
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import layertap
from layertap.cli.main import main
from layertap_engine.pipeline.processes import ProcessPool
from layertap_engine.storage.locations import locate
from layertap_engine.system.files import discard_lock, publishing, try_lock
from reference import read_corpus

STALLING = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from layertap.cli.main import main
from layertap.exports import convert

def stall(selected, draft, to):
    draft.write_text("half")
    with ThreadPoolExecutor(1) as pool:  # as when a thread waits for a server
        waiting = pool.submit(time.sleep, {seconds})
        print("stalled", flush=True)
        waiting.result()
        time.sleep(300)

convert.write_table = stall
main()
"""


def stalled_convert(store, output, seconds):
    command = [
        sys.executable,
        "-c",
        STALLING.format(seconds=seconds),
        "convert",
        store.path,
        "--to",
        "arrow",
        "-o",
        output,
    ]
    child = subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert child.stdout.readline() == b"stalled\n"
    return child


@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGTERM, 0), (signal.SIGINT, 300)])
def test_a_signal_leaves_no_draft_and_waits_for_no_thread(treebank, tmp_path, number, seconds):
    with stalled_convert(treebank(), tmp_path / "a.arrow", seconds) as child:
        child.send_signal(number)
        assert child.wait(100) == 128 + number
    assert list(tmp_path.iterdir()) == []


def test_a_rerun_removes_the_drafts_of_the_dead_alone(treebank, tmp_path):
    with stalled_convert(treebank(), output := tmp_path / "a[1].arrow", 0) as child:
        with publishing(output) as draft:
            draft.touch()
        assert len(list(tmp_path.glob("*.tmp"))) == 1
        child.kill()
    layertap.convert(treebank(), output, to="arrow", overwrite=True)
    assert list(tmp_path.iterdir()) == [output]


BUSY_POOL = """
import sys, time
from contextlib import closing
from pathlib import Path
from layertap_engine.pipeline.processes import ProcessPool
from layertap_engine.system.files import drafting

def write_for_ever(worker, path):
    grandchildren = ProcessPool("a b", 1)
    grandchildren.call(str.split, " ")
    with drafting(path) as draft:
        draft.write_text("half")
        print("busy", flush=True)
        time.sleep(300)

try:  # there is no __main__ guard
    with closing(ProcessPool(None, 1)) as pool:
        pool.call(write_for_ever, Path(sys.argv[1]))
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_busy_child_ends_with_its_parent_and_leaves_no_draft(write, tmp_path, number):
    script = write("script.py", BUSY_POOL)
    with subprocess.Popen(
        [sys.executable, script, tmp_path / "part"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.send_signal(number)
        _, errors = parent.communicate(timeout=100)  # this returns only when its descendants have ended too
    assert errors == b"" or number == signal.SIGKILL
    assert list(tmp_path.iterdir()) == [script]


def test_the_death_of_a_child_is_an_error():
    with closing(ProcessPool(None, 1)) as pool, pytest.raises(layertap.LayertapError, match="has died"):
        pool.call(lambda worker, code: os._exit(code), 1)


def test_labelling_removes_the_draft_of_a_killed_run(treebank, tmp_path):
    path = shutil.copytree(treebank().path, tmp_path / "store")
    (draft := path / f"tmp/labels.parquet.{'0' * 12}.tmp").touch()
    layertap.label(path, {"row": [0], "mark": [1]}, on="row")
    assert not draft.exists()


def test_loading_a_hub_model_leaves_no_thread(pretrained):
    """In a process of its own, since tqdm starts no thread once any bar has started one."""
    load = f"locate({pretrained('sentence-transformers/all-MiniLM-L6-v2')!r}, None)"
    program = f"from layertap_engine.models.loading.hub import locate; import threading; {load}; {load}"
    assert b"Monitor" not in subprocess.check_output([sys.executable, "-c", f"{program}; print(threading.enumerate())"])


def contend(folder, overlaps):
    for _ in range(1500):
        if lock := try_lock(folder / "a.lock"):
            try:
                (folder / "inside").mkdir()
                (folder / "inside").rmdir()
            except OSError:
                overlaps.value += 1
            discard_lock(lock)


def test_no_two_processes_hold_a_lock_that_is_being_discarded(tmp_path):
    overlaps = (context := multiprocessing.get_context("fork")).Value("i", 0)
    children = [context.Process(target=contend, args=(tmp_path, overlaps)) for _ in range(5)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    assert (overlaps.value, [child.exitcode for child in children]) == (0, [0] * 5)


def test_escape_codes_never_reach_the_terminal(bert, cli, write, tmp_path):
    name = "a\x1b]0;title\x07\x1b[2J"
    file = write("a.csv", f"text,{name}\nthe cat,1\n")
    said = [cli("extract", file, "-o", tmp_path / "a", "--model", bert, "--unit", "sentence")]
    said += [cli("extract", file, "-o", tmp_path / "b", "--model", bert, "--text-column", "other")]
    said += [cli("label", tmp_path / "a", write("b.csv", f'record,b{name}\n0,"1,500"'))]
    assert all("title" in one.out + one.err and "\x1b" not in one.out + one.err for one in said)


def test_a_word_that_the_output_cannot_encode_is_escaped(bert, tmp_path, monkeypatch):
    layertap.extract(["the выдра", "a cat"], tmp_path / "a", model=bert)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), "cp1252"))
    main(["search", str(tmp_path / "a"), "--row", "1", "--layers", "1"])
    assert "выдра".encode("ascii", "backslashreplace") in out.getvalue()


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///C:/a%20b/c", "C:/a b/c"),
        ("file://C:/a", "C:/a"),
        ("file://localhost/a#1", "/a#1"),
        ("file:///a", "/a"),
    ],
)
def test_a_file_url_keeps_its_whole_path(url, path):
    assert locate(url) == Path(path)


@pytest.fixture
def web(monkeypatch):
    """A server that sends "the cat" slowly, and notes what it was asked for."""

    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            for letter in b"the cat":
                self.wfile.write(bytes([letter]))
                time.sleep(0.03)

        def log_message(self, *arguments):
            pass

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_may_take_any_time_and_keeps_its_signature(web, monkeypatch):
    import aiohttp

    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.1))
    (record,) = read_corpus(f"{web.url}/a b.txt?key=a%2Fb%3A~&time=1%2C2")
    assert (record.content, web.asked) == ("the cat", ["/a%20b.txt?key=a%2Fb%3A~&time=1%2C2"])


def test_a_proxy_is_used(web, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.txt"
        monkeypatch.setenv("http_proxy", web.url)
        assert (read_corpus(url)[0].content, web.asked) == ("the cat", [url])


def test_an_interrupt_that_a_library_turns_into_another_error_still_ends_cleanly():
    program = """
import signal
from layertap.cli import main

def swallow(*_, **__):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        pass
    raise RuntimeError("no compiled object yet")

main.commands.main = swallow
signal.signal(signal.SIGINT, signal.default_int_handler)
main.main()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")
