"""Runs a folder of files in one consumer, and prints each verdict as JSON. It imports no PyTorch.

    consumers.py CONSUMER FOLDER

Beside each X.onnx lies X.pickle, with the first state, and for each call its inputs and eager
PyTorch's outputs. Where those are None, the file must fail, or at least give NaN.
"""

import base64
import importlib
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
sys.modules["openvino_telemetry"] = None  # Or the import reports itself.

MOST_SECONDS = 15
MODULES = {
    "onnxruntime": "onnxruntime",
    "webgpu": "onnxruntime",
    "one_thread": "onnxruntime",
    "web": "",
    "openvino": "openvino",
    "tract": "tract",
    "optimize": "onnxruntime onnxscript.optimizer",
    "onnxsim": "onnxruntime onnxsim",
    "onnxslim": "onnxruntime onnxslim",
}


def in_onnxruntime(model, options=None):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(model, options)
    session.disable_fallback()
    return lambda feeds: session.run(None, feeds)


def in_one_thread(path):
    """qemu cannot start a thread in a forked process."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return in_onnxruntime(path, options)


def in_webgpu(path):
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
    gpu = next(x for x in onnxruntime.get_ep_devices() if x.ep_name == provider.get_ep_name())
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([gpu], {})
    return in_onnxruntime(path, options)


def in_web(path):
    library = Path(os.environ["ONNX_GRAD_EXT_WEB_RUNTIME"]).resolve()
    command = ["node", Path(__file__).with_name("web.mjs"), library, path]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(feeds):
        encoded = {
            name: (x.dtype.name, x.shape, base64.b64encode(x.tobytes()).decode())
            for name, x in feeds.items()
        }
        print(json.dumps(encoded), file=node.stdin, flush=True)
        answer = json.loads(node.stdout.readline())
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return [
            np.frombuffer(base64.b64decode(x), kind).reshape(sizes) for kind, sizes, x in answer
        ]

    return run


def in_openvino(path):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feeds: compiled(list(feeds.values())).to_tuple()


def in_tract(path):
    import tract

    runnable = tract.onnx().load(path).into_model().into_runnable()
    return lambda feeds: [y.to_numpy() for y in runnable.run(list(feeds.values()))]


def in_optimize(path):
    import onnx
    import onnxscript.optimizer

    return in_onnxruntime(onnxscript.optimizer.optimize(onnx.load(path)).SerializeToString())


def in_onnxsim(path):
    import onnxsim

    return in_onnxruntime(onnxsim.simplify(path)[0].SerializeToString())


def in_onnxslim(path):
    import onnxslim

    return in_onnxruntime(onnxslim.slim(path).SerializeToString())


def agrees(got, want):
    got = np.asarray(got)
    slack = (1e-9 if want.dtype == np.float64 else 1e-3) * max(np.abs(1.0 * want).max(), 1e-2)
    return (got.dtype, got.shape) == (want.dtype, want.shape) and np.allclose(got, want, 0, slack)


def judge(consumer, path):
    signal.alarm(MOST_SECONDS)
    os.dup2(2, 1)  # Standard output is for the verdicts.
    run = globals()[f"in_{consumer}"](str(path))
    state, calls = pickle.loads(path.with_suffix(".pickle").read_bytes())
    for feeds, expected in calls:
        try:
            got = run(feeds | state)
        except Exception:
            if expected is None:
                continue
            raise
        own = len(got) - len(state)
        got, state = got[:own], dict(zip(state, map(np.array, got[own:]), strict=True))
        if expected is None:
            is_right = any(np.isnan(y).any() for y in got)
        else:
            is_right = len(got) == len(expected) and all(map(agrees, got, expected))
        if not is_right:
            return "wrong"
    return "right"


def main(consumer, folder):
    for module in MODULES[consumer].split():
        importlib.import_module(module)  # Once, for all the processes below.
    verdicts = {}
    for path in sorted(Path(folder).glob("*.onnx")):
        # A runtime may end its process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                verdicts[path.stem] = pool.submit(judge_or_explain, consumer, path).result()
            except Exception as error:
                verdicts[path.stem] = f"fails: {error}"
    print(json.dumps(verdicts))


def judge_or_explain(consumer, path):
    try:
        return judge(consumer, path)
    except Exception as error:  # A runtime's own errors may not be picklable.
        return f"fails: {' '.join(str(error).split())[:300]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
