"""Leaves out commands and what is sent through sockets. A run that needs their answer is ended."""

from __future__ import annotations

import builtins
import os
import socket
import subprocess
import sys
from typing import Any

from .. import _compat
from .._base.patches import Function, Patches
from .state import Unanswered, blocking, current, when_inside


def _leave_out(*_: Any, **__: Any) -> Unanswered:
    current().note_command()
    return Unanswered("a command")


class _Process(Unanswered):
    """It can be waited for."""

    wait = communicate = _leave_out

    def __enter__(self) -> _Process:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _start(_: Function, process: Any, *args: Any, **kwargs: Any) -> None:
    Unanswered.__init__(process, "a command")
    process.__class__ = _Process
    _leave_out()


def _send(_: Function, connection: Any, data: Any, *args: Any) -> int:
    return memoryview(data).nbytes


def _hook_sockets(patches: Patches, kind: type) -> None:
    for names, make in (
        (("send", "sendall", "sendto", "write"), when_inside(_send)),
        (("connect", "connect_ex", "shutdown"), when_inside(lambda *_: 0)),
        (
            (
                "recv",
                "recv_into",
                "recvfrom",
                "recvfrom_into",
                "recvmsg",
                "read",
                "accept",
                "do_handshake",
            ),
            blocking("waits for an answer from a socket"),
        ),
    ):
        for name in names:
            if hasattr(kind, name):
                patches.wrap(kind, name, make)


def install(patches: Patches) -> None:
    patches.wrap(os, "system", when_inside(_leave_out))
    for function in (subprocess.run, subprocess.call, subprocess.check_call):
        patches.divert(function, when_inside(_leave_out))
    patches.wrap(subprocess.Popen, "__init__", when_inside(_start))
    if "ssl" in sys.modules:
        _hook_sockets(patches, sys.modules["ssl"].SSLSocket)
    _hook_sockets(patches, socket.socket)
    for owner, name in (_compat.EXIT, (os, "abort")):
        patches.wrap(owner, name, blocking("ends the process"))
    patches.wrap(builtins, "input", blocking("waits for input"))
    patches.wrap(sys, "breakpointhook", when_inside(lambda *_, **__: None))
