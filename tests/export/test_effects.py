"""No run of an export acts outside the process, whichever side of a branch it is on."""

import asyncio
import concurrent.futures
import csv
import gzip
import io
import logging
import os
import pickle
import queue
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch.autograd import grad

import onnx_grad_ext
from helpers import ROUTES, ExportError, Fn, check, check_guarded, export, jit_save, leaf, script

CALM, WILD = (torch.ones(3),), (torch.full((3,), 900.0),)


def always(effect):
    def run(x):
        x = leaf(x)
        (slope,) = grad(x.sin().sum(), x)
        effect(slope)
        return slope

    return run


def rarely(effect):
    def run(x):
        x = leaf(x)
        (slope,) = grad(x.square().sum(), x)
        if slope.sum() > 1000:
            effect(slope)
        return slope

    return run


def contents(folder):
    return {
        path.relative_to(folder): (path.is_file() and path.read_bytes(), path.lstat().st_mode)
        for path in folder.rglob("*")
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "old.pt").write_bytes(b"an older checkpoint")
    (tmp_path / "best.pt").write_bytes(b"a week of training")
    (tmp_path / "link.pt").symlink_to(tmp_path / "best.pt")
    return tmp_path


def append(path):
    with open(path, "a") as file:
        file.write("a step\n")


def rotate(folder):
    torch.save(torch.ones(1), folder / "new.tmp")
    os.replace(folder / "best.pt", folder / "runs" / "old.pt")
    os.replace(folder / "new.tmp", folder / "best.pt")


def on_a_thread(work, **options):
    threading.Thread(target=lambda: (time.sleep(0.01), work()), **options).start()


def in_a_pool(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work)


SCRIPT = script(torch.nn.Linear(1, 1))
EFFECTS = {
    "torch.save": lambda folder, x: torch.save({"x": x}, folder / "best.pt"),
    "through a link": lambda folder, x: torch.save(x, folder / "link.pt"),
    "a script": lambda folder, x: jit_save(SCRIPT, folder / "best.pt"),
    "np.save": lambda folder, x: np.save(folder / "x.npy", np.ones(3)),
    "tofile": lambda folder, x: np.ones(3).tofile(folder / "best.pt"),
    "write_text": lambda folder, x: (folder / "best.pt").write_text(f"{x.sum():.2f}"),
    "append": lambda folder, x: append(folder / "log.txt"),
    "remove": lambda folder, x: os.remove(folder / "best.pt"),
    "rmtree": lambda folder, x: shutil.rmtree(folder / "runs"),
    "makedirs": lambda folder, x: os.makedirs(folder / "a" / "b", exist_ok=True),
    "copy": lambda folder, x: shutil.copyfile(folder / "runs" / "old.pt", folder / "copy.pt"),
    "chmod": lambda folder, x: os.chmod(folder / "best.pt", 0o400),
    "truncate": lambda folder, x: os.truncate(folder / "best.pt", 0),
    "symlink": lambda folder, x: os.symlink("best.pt", folder / "latest.pt"),
    "rotate": lambda folder, x: rotate(folder),
    "system": lambda folder, x: os.system(f"rm '{folder}/best.pt'"),
    "run": lambda folder, x: subprocess.run(["rm", folder / "best.pt"], check=True),
    "Popen": lambda folder, x: subprocess.Popen(["rm", folder / "best.pt"]).wait(),
    "thread": lambda folder, x: on_a_thread(lambda: append(folder / "best.pt")),
    "daemon": lambda folder, x: on_a_thread(lambda: append(folder / "best.pt"), daemon=True),
    "pool": lambda folder, x: in_a_pool(lambda: append(folder / "best.pt")),
}


@pytest.mark.parametrize("where", [always, rarely])
@pytest.mark.parametrize("name", EFFECTS)
def test_files_stay_as_they_are(name, where, folder):
    before = contents(folder)
    model = where(lambda x: EFFECTS[name](folder, x))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        export(model, CALM)
    assert contents(folder) == before


def test_a_side_that_only_saves_costs_nothing_in_the_file(folder):
    proto = export(rarely(lambda x: torch.save(x, folder / "best.pt")), CALM)
    assert proto.graph.node == export(rarely(lambda x: None), CALM).graph.node


def test_the_model_reads_what_it_has_written(folder):
    def through_a_file(_):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with open(os.path.join(scratch, "rate"), "wb") as file:
                pickle.dump(0.5, file)
            os.remove(folder / "best.pt")
            assert sorted(os.listdir(folder))[:2] == ["link.pt", "runs"]
            assert os.listdir(scratch) == ["rate"] and not (folder / "best.pt").exists()
            with open(os.path.join(scratch, "rate"), "rb") as file:
                assert pickle.load(file) == 0.5

    before = contents(folder)
    export(always(through_a_file), CALM)
    assert contents(folder) == before


def test_a_value_that_goes_through_a_file_is_refused(folder):
    def run(x):
        torch.save(always(lambda _: None)(x), folder / "slope.pt")
        return torch.load(folder / "slope.pt") + x

    with pytest.raises(ExportError), onnx_grad_ext.options(check=False):
        export(run, CALM)


@pytest.mark.parametrize("where", [always, rarely])
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_file_that_was_open_keeps_its_own_lines(opener, where, tmp_path):
    with opener(tmp_path / "log", "wt") as file:
        rows = csv.writer(file, lineterminator="\n")
        file.write("before\n")
        export(where(lambda x: (rows.writerow([1]), print(2, file=file, flush=True))), CALM)
        file.write("after\n")
    with opener(tmp_path / "log", "rt") as file:
        assert file.read() == "before\nafter\n"


@pytest.mark.parametrize("where", [always, rarely])
def test_a_database_keeps_its_open_transaction(where, tmp_path):
    database = sqlite3.connect(tmp_path / "runs.db")
    database.execute("CREATE TABLE steps (n)")
    database.execute("INSERT INTO steps VALUES (1)")

    def note(_):
        with database:
            database.cursor().execute("INSERT INTO steps VALUES (?)", (2,))

    export(where(note), CALM)
    database.commit()
    assert database.execute("SELECT n FROM steps").fetchall() == [(1,)]
    database.close()


@pytest.mark.parametrize("where", [always, rarely])
def test_a_mapped_file(where, tmp_path):
    mapped = np.memmap(tmp_path / "counts", np.int64, "w+", shape=2)

    def count(_):
        mapped[0] = 7

    export(where(count), CALM)
    assert mapped.tolist() == [0, 0]


@pytest.mark.parametrize("where", [always, rarely])
def test_nothing_is_sent(where):
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as server:

        def send(_):
            ours.sendall(b"loss")
            with socket.create_connection(server.getsockname()) as fresh:
                fresh.sendall(b"loss")

        export(where(send), CALM)
        for end, receive in ((theirs, lambda: theirs.recv(4)), (server, server.accept)):
            end.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


@pytest.mark.parametrize("where", [always, rarely])
def test_a_writer_on_an_older_thread_gets_nothing(where, tmp_path):
    lines = queue.Queue()

    def write():
        while lines.get():
            append(tmp_path / "events")

    (writer := threading.Thread(target=write)).start()
    try:
        export(where(lambda x: lines.put("loss")), CALM)
    finally:
        lines.put("")
        writer.join()
    assert not (tmp_path / "events").exists()


def test_other_threads_keep_writing(tmp_path):
    done, count = threading.Event(), []

    def write():
        while not done.wait(0.001):
            count.append(append(tmp_path / "own.txt"))

    (writer := threading.Thread(target=write)).start()
    export(always(lambda x: time.sleep(0.01)), CALM)
    done.set()
    writer.join()
    assert len((tmp_path / "own.txt").read_text().splitlines()) == len(count) > 0


def test_a_log_is_heard_once_and_its_handler_lives_on(tmp_path):
    logger = logging.getLogger("test_effects")

    def note(_):
        if not logger.handlers:
            logger.addHandler(logging.FileHandler(tmp_path / "train.log"))
        logger.warning("a step")

    try:
        export(always(note), CALM)
        logger.warning("later")
    finally:
        logger.handlers.pop().close()
    assert (tmp_path / "train.log").read_text() == "a step\nlater\n"


def after_a_command(folder):
    os.system(f"date > '{folder}/best.pt'")
    return (folder / "best.pt").read_bytes()


UNANSWERED = {
    "uses the result of a command": lambda folder: subprocess.check_output(["touch", folder / "x"]),
    "reads .* after a command": after_a_command,
    "starts or signals a process": lambda folder: os.posix_spawnp(
        "touch", ["touch", f"{folder}/x"], {}
    ),
    "waits for input": lambda folder: input(),
    "ends the process": lambda folder: os._exit(1),
}


@pytest.mark.parametrize("what", UNANSWERED)
def test_what_cannot_be_left_out_is_guarded_or_refused(what, folder):
    def effect(_):
        UNANSWERED[what](folder)

    before = contents(folder)
    check_guarded(rarely(effect), [CALM, WILD], condition=what)
    with pytest.raises(ExportError, match=f"(?s)it {what}.*test_effects.py.*is_in_onnx_export"):
        export(always(effect), CALM)
    export(always(lambda x: torch.onnx.is_in_onnx_export() or effect(x)), CALM)
    assert contents(folder) == before


def test_an_exit_on_a_rare_side_is_a_check():
    check(rarely(lambda x: sys.exit(3)), [CALM])


def test_an_export_inside_an_event_loop():
    async def main():
        check(always(lambda x: None), [CALM])

    asyncio.run(main())


@pytest.mark.parametrize("route", ROUTES)
def test_an_ordinary_model_has_the_effects_of_pytorchs_own_export(route, tmp_path):
    def lines(name):
        def run(x):
            append(tmp_path / name)
            return x.sin()

        torch.onnx.export(Fn(run), CALM, io.BytesIO(), dynamo=route == "default")
        return (tmp_path / name).read_text()

    with onnx_grad_ext.disabled():
        stock = lines("stock.txt")
    assert lines("ours.txt") == stock


def test_a_gradient_in_the_calling_code_is_not_the_models():
    def run(x):
        return x.cos() if x.isnan().any() else x.sin()

    leaf(torch.ones(())).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Fn(run), CALM, file := io.BytesIO(), dynamo=False)
    assert onnx.load_from_string(file.getvalue()).producer_name == "pytorch"


@pytest.mark.parametrize("refused", [False, True])
def test_the_report_has_no_folder_and_no_source(refused, tmp_path):
    def run(x):
        slope = always(lambda _: None)(x)
        return torch.poisson(slope.abs()) if refused else slope * len("0" * len(x))  # A secret.

    with pytest.raises(ExportError) if refused else pytest.warns(UserWarning):
        export(run, CALM, {0: {0: "n"}}, "default", report=True, artifacts_dir=tmp_path)
    (page,) = (path.read_text() for path in tmp_path.glob("*.md"))
    assert "test_effects.py:" in page
    assert "secret" not in page and os.path.dirname(__file__) not in page


def test_a_compiled_library_that_holds_a_file_open(tmp_path):
    """safetensors stands for one such as HDF5, whose writes make no system call at first."""
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "weights")
    library = safetensors.safe_open(tmp_path / "weights", "pt")
    export(always(lambda x: library.keys()), CALM)
    descriptor = os.open(tmp_path / "held", os.O_RDWR | os.O_CREAT)
    try:
        check_guarded(rarely(lambda x: library.keys()), [CALM, WILD], condition="may write")
        with pytest.raises(ExportError, match="safe_open, which may write to the open file held"):
            export(always(lambda x: library.keys()), CALM)
        check(always(lambda x: None), [CALM])
    finally:
        os.close(descriptor)


def test_a_writer_that_makes_its_own_system_calls(folder):
    """Whether safetensors does depends on its release."""
    before = contents(folder)
    try:
        export(always(lambda x: safetensors.torch.save_file({}, folder / "best.pt")), CALM)
    except ExportError as error:
        assert "direct system call" in str(error)
    assert contents(folder) == before
