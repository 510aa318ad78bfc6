"""Builds and runs examples/on_device/train.cpp. docs/running.md says what it needs."""

import os
import resource
import shutil
import signal
import subprocess

import pytest
from safetensors.torch import load_file
from spirals import EXAMPLES, EXPORT, batch, eager_losses

PREFIX = os.environ.get("ONNX_GRAD_EXT_ONNXRUNTIME")
pytestmark = pytest.mark.skipif(not PREFIX, reason="set ONNX_GRAD_EXT_ONNXRUNTIME to its prefix")


def test_it_trains_stops_resumes_and_pytorch_loads_its_checkpoint(tmp_path):
    build, whole, parts = (tmp_path / name for name in ("build", "whole", "parts"))
    configure = ["-S", EXAMPLES / "on_device", "-B", build, f"-DCMAKE_PREFIX_PATH={PREFIX}"]
    subprocess.run(["cmake", *configure], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    EXPORT["write"](whole)
    shutil.copytree(whole, parts)
    checkpoint = parts / "state.safetensors"

    def train(folder, steps, **options):
        command = [build / "train", folder, str(steps)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    said = train(whole, 200).stdout.splitlines()
    assert float(said[0].split()[-1]) == pytest.approx(eager_losses(50)[-1], rel=1e-2)
    assert said[-1] == "after 200 steps, 96 of 96 new points are right"

    # The system ends this run in the middle of a save, at the limit on a file's size.
    train(parts, 70)
    before = checkpoint.read_bytes()
    limit = len(before) // 2
    cut = train(
        parts, 200, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit,) * 2)
    )
    assert cut.returncode == -signal.SIGXFSZ and checkpoint.read_bytes() == before
    assert train(parts, 200).stdout.splitlines() == said[1:]
    assert checkpoint.read_bytes() == (whole / "state.safetensors").read_bytes()

    model, saved = EXPORT["Classifier"](), load_file(checkpoint)
    model.load_state_dict({name: saved[name] for name in model.state_dict()})
    points, labels = batch(200)
    assert model.predict(points).argmax(1).equal(labels)

    with subprocess.Popen([build / "train", parts, str(10**9)], stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.send_signal(signal.SIGINT)
        last = running.communicate(timeout=60)[0].splitlines()[-1]
    assert int(last.split()[1]) == load_file(checkpoint)["optimizer.net.0.weight.step"] > 200

    for damaged in (before[:4], before[:100], before[:-10], b"\xff" * 100):
        checkpoint.write_bytes(damaged)
        assert "no checkpoint of this model" in train(parts, 200).stderr
        assert checkpoint.read_bytes() == damaged
