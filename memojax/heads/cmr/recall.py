"""Recall under CMR, and its conditional response probability (CRP) by lag."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.errors import UserError

ITEMS = 100  # The state after the last item ends a run.
MOST_RECALLS = 50
STARTS = 20
RUNS = 1000
LAGS = np.arange(-8, 9)
STOPPED = -1

Square = Float[np.ndarray, "state state"]


def associations(beta_enc: float) -> Square:
    """[i, j]: how much of item i is left in the context in which j is studied."""
    ahead = np.arange(ITEMS + 1) - np.arange(ITEMS + 1)[:, None]
    return np.where(ahead > 0, (1.0 - beta_enc) ** np.maximum(ahead - 1, 0), 0)


def _responses(beta_enc: float, gamma_ft: float) -> tuple[np.ndarray, np.ndarray]:
    """All that a run needs of its context is linear in it: the items' cumulative activation, and the context's overlap
    with what each item would retrieve. Gives both [2, item, state] for the context that an item retrieves, and for
    the item alone, with which a run starts."""
    matrix = associations(beta_enc)
    retrieved = (1 - gamma_ft) * np.eye(ITEMS + 1) + gamma_ft * matrix.T
    retrieved[0] = np.eye(ITEMS + 1)[0]  # Never recalled, as nothing leads to it.
    retrieved /= np.linalg.norm(retrieved, axis=1, keepdims=True)
    return np.stack([retrieved @ matrix.cumsum(1), retrieved @ retrieved.T]), np.stack([matrix.cumsum(1), retrieved.T])


@functools.partial(jax.jit, static_argnames="runs")
def _recall(responses: Array, initial: Array, beta_rec: Array, key: Array, runs: int) -> Int[Array, "run recall"]:
    def step(carry: tuple[Array, Array], draw: Array) -> tuple[tuple[Array, Array], Array]:
        cumulative, overlap = carry
        item = (cumulative[:, :ITEMS] <= (draw * cumulative[:, -1])[:, None]).sum(1)
        cosine = jnp.take_along_axis(overlap, item[:, None], axis=1)
        scale = jax.lax.rsqrt((1 - beta_rec) ** 2 + beta_rec**2 + 2 * beta_rec * (1 - beta_rec) * cosine)
        old, new = (1 - beta_rec) * scale, beta_rec * scale
        return (old * cumulative + new * responses[0][item], old * overlap + new * responses[1][item]), item

    first = jnp.tile(initial[0], (runs, 1)), jnp.tile(initial[1], (runs, 1))
    items = jax.lax.scan(step, first, jax.random.uniform(key, (MOST_RECALLS, runs)))[1].T
    return jnp.where(jnp.cumsum(items == ITEMS, axis=1) > 0, STOPPED, items)


def _runs(
    beta_enc: float, beta_rec: float, gamma_ft: float, starts: range, runs: int, seed: int
) -> Int[np.ndarray, "start run recall"]:
    """Every choice of parameters meets the same random numbers, so that a CRP changes smoothly with them."""
    responses, initial = (array.astype(np.float32) for array in _responses(beta_enc, gamma_ft))
    keys = [jax.random.fold_in(jax.random.key(seed), start) for start in starts]
    queued = [
        _recall(responses, initial[:, s], np.float32(beta_rec), k, runs) for s, k in zip(starts, keys, strict=True)
    ]
    return np.array(queued)


def _check(beta_enc: float, beta_rec: float, gamma_ft: float, runs: int) -> None:
    for name, value in {"beta_enc": beta_enc, "beta_rec": beta_rec, "gamma_ft": gamma_ft}.items():
        if not 0 <= value <= 1:
            raise UserError(f"{name} must be from 0 to 1, not {value!r}")
    if runs < 1:
        raise UserError(f"runs must be at least 1, not {runs!r}")


def simulate(
    beta_enc: float, beta_rec: float, gamma_ft: float, start: int = 0, runs: int = RUNS, seed: int = 0
) -> Int[np.ndarray, "run recall"]:
    """Simulates up to 50 recalls of 100 items after the cue `start`. Items may repeat, and -1 follows a run's end."""
    _check(beta_enc, beta_rec, gamma_ft, runs)
    if start not in range(ITEMS):
        raise UserError(f"start must be an item from 0 to {ITEMS - 1}, not {start!r}")
    return _runs(beta_enc, beta_rec, gamma_ft, range(start, start + 1), runs, seed)[0]


def _lag_shares(recalls: Int[np.ndarray, "run recall"], start: int) -> Float[np.ndarray, " lag"]:
    """Each run counts once, however long it is."""
    made = recalls != STOPPED
    lags = np.diff(recalls, prepend=start)
    near = made & (abs(lags) <= LAGS[-1])
    return np.bincount(lags[near] - LAGS[0], (near / np.maximum(made.sum(1, keepdims=True), 1))[near], len(LAGS))


def _fixed_context(matrix: Square, start: int) -> Float[np.ndarray, " lag"]:
    """Recalls are independent draws."""
    return np.correlate(matrix[start], matrix[start], "full")[ITEMS + LAGS]


def _chain(matrix: Square, start: int) -> Float[np.ndarray, " lag"]:
    """Each item cues the next, so recall goes only forwards."""
    shares, reached, totals = np.zeros(len(LAGS)), np.eye(ITEMS + 1)[start], matrix.sum(1)
    for lag in LAGS[LAGS > 0]:
        reached = reached @ matrix
        shares[lag - LAGS[0]] = reached[:-lag] @ (np.diagonal(matrix, lag) / totals[:-lag]) / reached.sum()
    return shares


def crp_by_start(
    beta_enc: float, beta_rec: float, gamma_ft: float, runs: int = RUNS, seed: int = 0
) -> Float[np.ndarray, "start lag"]:
    _check(beta_enc, beta_rec, gamma_ft, runs)
    if gamma_ft == 0 and beta_rec in (0, 1):  # The authors' two formulas
        shares = [(_chain if beta_rec else _fixed_context)(associations(beta_enc), s) for s in range(STARTS)]
    else:
        shares = list(map(_lag_shares, _runs(beta_enc, beta_rec, gamma_ft, range(STARTS), runs, seed), range(STARTS)))
    if not np.sum(shares, axis=1).all():
        raise UserError(f"{runs} runs gave no recall within {LAGS[-1]} items of the last; ask for more")
    return shares / np.sum(shares, axis=1, keepdims=True)


def crp(
    beta_enc: float, beta_rec: float, gamma_ft: float, runs: int = RUNS, seed: int = 0
) -> Float[np.ndarray, " lag"]:
    """Returns the CRP at lags -8 to 8, which sums to 1. Each of the first 20 items is the cue of `runs` runs."""
    return crp_by_start(beta_enc, beta_rec, gamma_ft, runs, seed).mean(0)
