"""The `ONNXProgram` that the plain export call returns."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch

from .._compat import legacy, pytree
from .files import PathLike, staged_together

#: In a file's metadata, the names of its state as JSON.
STATE_KEY = "onnx_grad_ext.state"


class ONNXProgram(torch.onnx.ONNXProgram):
    """PyTorch's own, but a call may leave out the state, and saving harms no other file."""

    def _with_state(self, args: Any, kwargs: Any) -> list[Any]:
        """State that the arguments leave out is zeros, as for a first run."""
        given = [x for x in pytree.tree_leaves((args, kwargs)) if x is not None]
        state = set(json.loads(self.model.metadata_props.get(STATE_KEY, "[]")))
        for each in list(self.model.graph.inputs)[len(given) :]:
            if each.name not in state or each.shape is None or each.dtype is None:
                break
            sizes = [n if isinstance(n, int) else 0 for n in each.shape]
            given.append(torch.zeros(sizes, dtype=legacy.dtype_of(int(each.dtype)), device="cpu"))
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        return super().__call__(*self._with_state(args, kwargs))

    def call_reference(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        return super().call_reference(*self._with_state(args, kwargs))

    def apply_weights(self, state_dict: dict[str, torch.Tensor]) -> None:
        """A weight that is state gets this as its first value."""
        stored = self.model.graph.initializers
        super().apply_weights(
            {f"{k}.first" if f"{k}.first" in stored else k: x for k, x in state_dict.items()}
        )

    def save(self, destination: PathLike, **options: Any) -> None:
        if not isinstance(destination, str | os.PathLike):
            return super().save(destination, **options)
        with staged_together([destination]) as files:
            path = files.path_of(0)
            if files.can_have_data():
                # PyTorch names the data after the model, and for a large one writes it unasked.
                path = files.add_data(os.path.basename(destination)).with_suffix("")
            else:
                options["external_data"] = False
            super().save(path, **options)
            shutil.move(path, files.path_of(0))
            if not files.can_have_data() and os.path.exists(f"{path}.data"):
                files.add_data(path.name)  # It raises.
