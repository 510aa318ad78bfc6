"""Times an AdamW step of a pretrained language model, in eager PyTorch and from the exported file.

    python benchmarks/training.py [JOB ...] [--model NAME] [--rows 2] [--length 64] [--steps 4]

Each measurement has a process of its own and one thread. Its memory is the peak that it adds after
the imports, which Linux reports. It needs transformers and peft, and torchao for the job int8.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

JOBS = {
    "lora": "LoRA",
    "int8": "LoRA over int8",
    "all": "All weights",
    "checkpointed": "LoRA with checkpoints",
}
WAYS = {"eager": "Eager PyTorch", "export": "The export", "run": "`run`", "bound": "`IOBinding`"}


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def trainer_maker(job, name):
    """Imports what the job needs, and returns the function that loads the model."""
    import peft
    import torch
    import torch._dynamo
    import transformers

    import onnx_grad_ext  # noqa: F401

    if job == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

    class Trainer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float)
            if job == "checkpointed":
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
            if job != "all":
                self.model = peft.get_peft_model(
                    self.model, peft.LoraConfig(r=8, task_type="CAUSAL_LM")
                )
            if job == "int8":
                is_frozen = lambda m, path: (  # noqa: E731
                    type(m) is torch.nn.Linear and "lora_" not in path and "lm_head" not in path
                )
                quantize_(self.model, Int8WeightOnlyConfig(), is_frozen)
            trained = [p for p in self.model.parameters() if p.requires_grad]
            self.optimizer = torch.optim.AdamW(trained, lr=1e-4)
            self.train()

        def forward(self, tokens):
            loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss.detach()

    return Trainer


def file_step(path, is_bound):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = ort.InferenceSession(path, options)
    state = {}
    for each in session.get_inputs()[1:]:
        dtype = each.type.removeprefix("tensor(").removesuffix(")")
        state[each.name] = np.zeros(each.shape, "float32" if dtype == "float" else dtype)

    def run(tokens):
        loss, *following = session.run(None, {"tokens": tokens, **state})
        state.update(zip(state, following, strict=True))
        return loss

    if not is_bound:
        return run
    in_place = json.loads(session.get_modelmeta().custom_metadata_map["onnx_grad_ext.in_place"])
    spare = {name: x if name in in_place else np.empty_like(x) for name, x in state.items()}
    binding = session.io_binding()

    def run_bound(tokens):
        binding.bind_cpu_input("tokens", tokens)
        binding.bind_output("loss")
        for name in state:
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(state[name]))
            binding.bind_ortvalue_output(
                f"{name}.next", ort.OrtValue.ortvalue_from_numpy(spare[name])
            )
            state[name], spare[name] = spare[name], state[name]
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run_bound


def measure(args):
    (job,), path = args.jobs, str(args.folder / "step.onnx")
    batches = np.random.default_rng(0).integers(1000, size=(args.steps, args.rows, args.length))
    if args.way in ("eager", "export"):
        import torch

        make, batches = trainer_maker(job, args.model), torch.from_numpy(batches)
    else:
        import onnxruntime  # noqa: F401
    before, seconds, losses = megabytes("VmRSS"), [], []
    step = make() if args.way in ("eager", "export") else file_step(path, args.way == "bound")
    for tokens in batches[: 1 if args.way == "export" else None]:
        start = time.process_time()
        if args.way == "export":
            warnings.filterwarnings("ignore", "onnx_grad_ext: later calls")
            shapes = ({0: "rows", 1: "length"},)
            torch.onnx.export(step, (tokens,), path, output_names=["loss"], dynamic_shapes=shapes)
        else:
            losses.append(float(step(tokens)))
        seconds.append(time.process_time() - start)
    print(json.dumps([min(seconds[1:] or seconds), megabytes("VmHWM") - before, losses]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"--rows": 2, "--length": 64, "--steps": 4}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if args.way:
        return measure(args)
    print(f"| Job | {' | '.join(WAYS.values())} | File | Losses differ by |\n{'|---' * 7}|")
    given = [f"--{name}={getattr(args, name)}" for name in ("model", "rows", "length", "steps")]
    for job in args.jobs or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, job, *given, "--folder", folder, "--way"]
            one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
            said = [subprocess.check_output([*command, way], env=one_thread) for way in WAYS]
            size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20
        found = [json.loads(each.splitlines()[-1]) for each in said]
        apart = np.abs(np.subtract([found[2][2], found[3][2]], found[0][2])).max()
        cells = [f"{seconds:.3g} s, {peak:.0f} MB" for seconds, peak, _ in found]
        print(f"| {JOBS[job]} | {' | '.join(cells)} | {size:.0f} MB | {apart:.0e} |", flush=True)


if __name__ == "__main__":
    main()
