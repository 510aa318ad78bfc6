"""Exports programs.py, and tries the files in other runtimes and optimisers.

With no argument it tries all of them, and rewrites the table in docs/runtimes.md. Each is installed
in a folder of its own under build/runtimes. Three kinds of row need more:

- arm: micromamba, and Debian's qemu-user and libc6-arm64-cross.
- web: Node, and the `dist` folder of onnxruntime-web in ONNX_GRAD_EXT_WEB_RUNTIME.
- webgpu, without a GPU: conda-forge's mesa-lavapipe and libvulkan-loader in a folder PREFIX, with
  LD_LIBRARY_PATH=PREFIX/lib and VK_ICD_FILENAMES=PREFIX/share/vulkan/icd.d/lvp_icd.x86_64.json.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import onnx  # noqa: E402
import torch  # noqa: E402
from programs import PROGRAMS  # noqa: E402

import onnx_grad_ext  # noqa: E402
from helpers import as_in_file, eager, export, session, tensors, zero_state  # noqa: E402

PAGE = HERE.parents[1] / "docs" / "runtimes.md"
ARM_CORE = (
    "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    "CPU part\t: 0xd08\nCPU revision\t: 3\n"
)
OPTIONS = {"default": {}, "portable": {"portable": True}, "gpu": {"target": "gpu"}}


@dataclasses.dataclass
class Runtime:
    title: str
    # The function in consumers.py. Without one, the export's reading of its table is all there is.
    consumer: str | None
    # The first has the version. One that is pinned is installed, and the others must be there.
    # For a runtime that is no Python package, just the version.
    packages: str
    files: str = "default"
    # A file whose export's warning matches this is not promised to be right.
    warned: str = "run time"
    may_fail: bool = False
    on_arm: bool = False


def onnxruntime(version):
    return Runtime("ONNX Runtime, CPU", "onnxruntime", f"onnxruntime=={version}")


RUNTIMES = {
    "onnxruntime-1.20": onnxruntime("1.20.1"),
    "onnxruntime-1.23": onnxruntime("1.23.2"),
    "onnxruntime-1.26": onnxruntime("1.26.0"),
    "onnxruntime-1.29": onnxruntime("1.29.0"),
    "onnxruntime": Runtime("ONNX Runtime, CPU", "onnxruntime", "onnxruntime"),
    "arm": Runtime(
        "ONNX Runtime, ARM in qemu", "one_thread", "onnxruntime==1.32.0 numpy==2.4.6", on_arm=True
    ),
    "web": Runtime("ONNX Runtime Web, WebAssembly", "web", "1.29"),
    "web-portable": Runtime("ONNX Runtime Web, WebAssembly", "web", "1.29", "portable"),
    "gpu-files": Runtime("ONNX Runtime, CPU", "onnxruntime", "onnxruntime", "gpu"),
    "optimize": Runtime("After `ONNXProgram.optimize()`", "optimize", "onnxscript"),
    "onnxsim": Runtime("After onnxsim", "onnxsim", "onnxsim==0.8.1"),
    "onnxslim": Runtime("After onnxslim", "onnxslim", "onnxslim==0.1.99 colorama==0.4.6"),
    "openvino": Runtime("OpenVINO, CPU", "openvino", "openvino", "portable", "run time|OpenVINO"),
    "webgpu": Runtime(
        "ONNX Runtime, WebGPU", "webgpu", "onnxruntime-ep-webgpu==0.4.0", "portable", may_fail=True
    ),
    "tract": Runtime("tract", "tract", "tract==0.23.9", "portable", may_fail=True),
    "cuda": Runtime("ONNX Runtime, CUDA", None, "1.32", "gpu", "CUDA"),
    "tensorrt": Runtime("TensorRT", None, "10.0", "portable", "run time|TensorRT"),
}


@functools.cache
def export_all(folder, files):
    """What each export has warned of. One that is refused is left out."""
    said = {}
    (folder / files).mkdir()
    for name, build in PROGRAMS.items():
        torch.manual_seed(0)
        program, path = build(), folder / files / f"{name}.onnx"
        options = onnx_grad_ext.options(always=True, **OPTIONS[files])
        with options, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                onnx.save(export(program.model, program.inputs[0], {0: {0: "n"}}, "default"), path)
            except onnx_grad_ext.ExportError:
                if files == "portable":
                    continue
                raise
        said[name] = " ".join(str(each.message) for each in caught)
        state = zero_state(session(onnx.load(path)))
        call = (lambda model, args: tensors(model(*args))) if state else eager
        pairs = [
            (args, list(map(as_in_file, call(program.model, args)))) for args in program.inputs
        ]
        pairs += [(args, None) for args in program.invalid]
        calls = [({f"in{i}": as_in_file(x) for i, x in enumerate(args)}, y) for args, y in pairs]
        path.with_suffix(".pickle").write_bytes(pickle.dumps((state, calls)))
    return said


def arm_python(folder):
    """The command that starts Python for ARM."""
    prefix, root = folder / "python", folder / "root"
    if not root.exists():
        create = ["micromamba", "create", "-qy", "--platform=linux-aarch64", "-c", "conda-forge"]
        environment = {**os.environ, "CONDA_OVERRIDE_GLIBC": "2.36"}
        subprocess.run([*create, "-p", prefix, "python=3.11"], env=environment, check=True)
        (root / "proc").mkdir(parents=True)
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
        # ONNX Runtime would read the host's.
        cores = (f"processor\t: {i}\n{ARM_CORE}\n" for i in range(os.cpu_count()))
        (root / "proc" / "cpuinfo").write_text("".join(cores))
    return ["qemu-aarch64", "-cpu", "cortex-a72", "-L", root, prefix / "bin" / "python3.11"]


def verdicts_of(name, folder):
    runtime, installed = RUNTIMES[name], HERE.parents[1] / "build" / "runtimes" / name
    if "==" in runtime.packages:
        install = ["uv", "pip", "install", "--quiet", "--system-certs", "--no-deps", "--target"]
        for_arm = ["--python-platform=aarch64-manylinux_2_28", "--python-version=3.11"]
        packages = [*runtime.packages.split(), *(for_arm if runtime.on_arm else [])]
        subprocess.run([*install, installed, *packages], check=True)
    python = arm_python(installed) if runtime.on_arm else [sys.executable]
    command = [*python, HERE / "consumers.py", runtime.consumer, folder / runtime.files]
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    return json.loads(
        subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    )


def row_of(name, folder):
    """The row of the table, and whether the runtime has kept what the docs promise."""
    runtime = RUNTIMES[name]
    said = export_all(folder, runtime.files)
    promised = [each for each in said if not re.search(runtime.warned, said[each])]
    counts = [len(PROGRAMS) - len(said), len(said) - len(promised)]
    if runtime.consumer is None:
        cells = [
            runtime.packages,
            runtime.files,
            *counts,
            f"{len(promised)}, read from its table",
            "not run",
            "not run",
        ]
        return [runtime.title, *cells], True
    print(f"{name} ...", flush=True)
    verdicts = verdicts_of(name, folder)
    for each in promised:
        if verdicts[each] != "right":
            print(f"{name}, {each}: {verdicts[each]}", flush=True)
    right, fails, wrong = (
        sum(verdicts[each].startswith(word) for each in promised)
        for word in ("right", "fails", "wrong")
    )
    package, _, version = runtime.packages.split()[0].partition("==")
    version = version or (package if package[0].isdigit() else importlib.metadata.version(package))
    holds = not wrong and (runtime.may_fail or not fails)
    return [runtime.title, version, runtime.files, *counts, right, fails, wrong], holds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNTIMES))
    names = parser.parse_args().names
    if unknown := set(names) - set(RUNTIMES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        rows, held = zip(*(row_of(name, Path(folder)) for name in names or RUNTIMES), strict=True)
    head = ["Runtime", "Version", "Files", "Refused", "Warned of", "Right", "Fail", "Wrong"]
    table = "".join(
        f"| {' | '.join(map(str, row))} |\n" for row in [head, ["---"] * len(head), *rows]
    )
    print(table, end="")
    if not names and all(held):
        before, _, after = re.split("(?s)(?<=<!-- results -->\n)(.*)(?=<!-- end)", PAGE.read_text())
        PAGE.write_text(before + table + after)
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main())
