"""Ways to run part of a model where the recorder, which belongs to one thread, cannot see it."""

from __future__ import annotations

import concurrent.futures
import os
import threading
from typing import Any

import torch

from . import origin
from .patches import Function, Patches, refuse


def _submit_here(_: Function, _pool: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(function(*args, **kwargs))
    return future


def _start_thread(original: Function, thread: threading.Thread) -> None:
    # Libraries start threads for progress bars and the like.
    filename = origin.caller().f_code.co_filename
    if not origin.is_library(filename) or f"{os.sep}parallel{os.sep}" in filename:
        refuse(
            "threading.Thread",
            "what another thread computes cannot be followed",
            "Do the work on the calling thread. For DataParallel, export its .module.",
        )
    original(thread)


def _refuse_control_flow(original: Function, *_: Any, **__: Any) -> None:
    refuse(
        f"torch.{original.__name__}",
        "it runs its functions through the compiler, where they cannot be followed",
        "Use torch.where, or write the branch or loop in a scripted function.",
    )


def install(patches: Patches) -> None:
    patches.while_listening(concurrent.futures.ThreadPoolExecutor, "submit", _submit_here)
    patches.while_listening(threading.Thread, "start", _start_thread)
    for name in ("cond", "while_loop"):
        if hasattr(torch, name):
            patches.while_listening(torch, name, _refuse_control_flow)
