"""The programs of structure_workloads.py in JAX: as plainly, and with folx or asdex."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import asdex
import folx
import jax
import jax.numpy as jnp

from workloads import Workload

Function = Callable[..., Any]
Weights = list[jax.Array]


def _mlp(weights: Weights, x: jax.Array) -> jax.Array:
    for k in range(0, len(weights), 2):
        x = (jnp.tanh(x) if k else x) @ weights[k].T + weights[k + 1]
    return x


def _stencil(weights: Weights, u: jax.Array) -> jax.Array:
    x = u[None, None]
    for k in range(0, len(weights), 2):
        x = (
            jax.lax.conv(jnp.tanh(x) if k else x, weights[k], (1,), "SAME")
            + weights[k + 1][:, None]
        )
    return x[0, 0]


def _laplacians(f: Function, sparsity: int) -> dict[str, Function]:
    return {
        "JAX": jax.vmap(lambda p: jnp.trace(jax.hessian(f)(p))),
        "folx": jax.vmap(lambda p: folx.forward_laplacian(f, sparsity)(p).laplacian),
    }


def tall_jacobian(weights: Weights, *_: jax.Array) -> dict[str, Function]:
    return {"JAX": jax.vmap(jax.jacrev(functools.partial(_mlp, weights)))}


def batch_blocks(weights: Weights, x: jax.Array) -> dict[str, Function]:
    net = functools.partial(_mlp, weights)
    sparse = asdex.jacobian(net, x, output_format="dense")
    return {
        "JAX": lambda x: jax.jacrev(net)(x).diagonal(0, 0, 2),
        "asdex": lambda x: sparse(x).diagonal(0, 0, 2),
    }


def hessian_trace(weights: Weights, *_: jax.Array) -> dict[str, Function]:
    return _laplacians(lambda p: _mlp(weights, p).sum(), 0)


def particle_laplacian(weights: Weights, *_: jax.Array) -> dict[str, Function]:
    def amplitude(p: jax.Array) -> jax.Array:
        return _mlp(weights[6:], jnp.tanh(_mlp(weights[:6], p.reshape(16, 3))).mean(0)).sum()

    return _laplacians(amplitude, 6)


def banded_jacobian(weights: Weights, u: jax.Array) -> dict[str, Function]:
    def step(v: jax.Array) -> jax.Array:
        return v - _stencil(weights, v)

    return {"JAX": jax.jacrev(step), "asdex": asdex.jacobian(step, u, output_format="dense")}


def banded_hessian(weights: Weights, u: jax.Array) -> dict[str, Function]:
    def energy(v: jax.Array) -> jax.Array:
        return _stencil(weights, v).sum()

    return {"JAX": jax.hessian(energy), "asdex": asdex.hessian(energy, u, output_format="dense")}


def clipped_gradients(weights: Weights, *_: jax.Array) -> dict[str, Function]:
    def loss(weights: Weights, row: jax.Array, label: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(_mlp(weights, row))[label]

    def clipped(x: jax.Array, labels: jax.Array) -> Weights:
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(weights, x, labels)
        norms = jnp.sqrt(sum(jnp.square(g.reshape(len(x), -1)).sum(1) for g in each))
        return [jnp.einsum("b,b...->...", 1 / jnp.maximum(norms, 1), g) for g in each]

    return {"JAX": clipped}


def large_vocabulary(weights: Weights, *_: jax.Array) -> dict[str, Function]:
    def loss(h: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(h @ weights[0].T), labels[:, None], 1).sum()

    return {"JAX": jax.grad(loss)}


def long_simulation(_: Weights, *example: jax.Array) -> dict[str, Function]:
    steps = int(example[2])

    def misfit(speed: jax.Array, u: jax.Array, _: jax.Array) -> jax.Array:
        def step(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            u, v = state
            v += 0.1 * speed * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u) - 0.001 * jnp.tanh(u)
            return u + 0.1 * v, v

        return jnp.square(jax.lax.fori_loop(0, steps, step, (u, jnp.zeros_like(u)))[0]).sum()

    return {"JAX": jax.grad(misfit)}


def compiled(name: str, workload: Workload) -> dict[str, Callable[[], list[jax.Array]]]:
    """For each library that applies, a call on the timed inputs, with the workload's weights."""
    weights = [jnp.asarray(weight.numpy()) for weight in workload.model.parameters()]
    inputs = [jnp.asarray(x.numpy()) for x in workload.timed]

    def call(function: Function) -> list[jax.Array]:
        return jax.block_until_ready(jax.tree.leaves(function(*inputs)))

    functions = globals()[name](weights, *inputs)
    return {label: functools.partial(call, jax.jit(f)) for label, f in functions.items()}
