"""Recall under CMR, and its conditional response probability (CRP) by lag.

A list of items is studied and then recalled. A run is one attempt at recall, which starts from one item as its cue.
The lag of a recall is its place in the list less that of the item before it.
"""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.errors import UserError

ITEMS = 100  # The state after the last item ends a run.
MOST_RECALLS = 50
STARTS = 20
RUNS = 1000
LAGS = np.arange(-8, 9)
STOPPED = -1

_ONE_HOT = np.eye(ITEMS + 1)

Recalls = Int[np.ndarray, "run recall"]
ByLag = Float[np.ndarray, " lag"]


def associations(beta_enc: float) -> Float[np.ndarray, "state state"]:
    """Returns at [i, j] how much of item i is left in the context in which j is studied."""
    earlier, later = np.indices(_ONE_HOT.shape)
    return np.triu((1.0 - beta_enc) ** abs(later - earlier - 1), 1)


@functools.lru_cache
def _responses(beta_enc: float, gamma_ft: float) -> Float[np.ndarray, "2 item 2 state"]:
    """Returns the response to each item as a cue, and then the response to the context that each item retrieves.

    The response to a context is all that a run needs of it: the items' cumulative activation, and the context's
    overlap with what each item would retrieve. Both are linear in the context, so a run can update them in its place.
    """
    matrix = associations(beta_enc)
    retrieved = (1 - gamma_ft) * _ONE_HOT + gamma_ft * matrix.T
    retrieved[0] = _ONE_HOT[0]  # Never recalled, as nothing leads to it.
    retrieved /= np.linalg.norm(retrieved, axis=1, keepdims=True)
    return np.einsum("kic,rcs->kirs", [_ONE_HOT, retrieved], [matrix.cumsum(1), retrieved.T]).astype(np.float32)


@functools.partial(jax.jit, static_argnames="runs")
def _recall(to_cue: Array, to_retrieved: Array, beta_rec: float, key: Array, runs: int) -> Int[Array, "run recall"]:
    """Draws the items of each run. The first two arguments are responses, as `_responses` defines them."""

    def step(response: Array, draw: Array) -> tuple[Array, Array]:
        cumulative, overlap = response
        item = (cumulative[:ITEMS] <= draw * cumulative[-1]).sum()
        # The context moves towards what the item retrieves, and is scaled back to length 1.
        kept = 1 - beta_rec
        scale = jax.lax.rsqrt(kept**2 + beta_rec**2 + 2 * beta_rec * kept * overlap[item])
        return kept * scale * response + beta_rec * scale * to_retrieved[item], item

    draws = jax.random.uniform(key, (MOST_RECALLS, runs)).T
    return jax.vmap(lambda one_run: jax.lax.scan(step, to_cue, one_run)[1])(draws)


def _check(beta_enc: float, beta_rec: float, gamma_ft: float, runs: int) -> None:
    for name, value in {"beta_enc": beta_enc, "beta_rec": beta_rec, "gamma_ft": gamma_ft}.items():
        if not 0 <= value <= 1:
            raise UserError(f"{name} must be from 0 to 1, not {value!r}")
    if runs < 1:
        raise UserError(f"runs must be at least 1, not {runs!r}")


def simulate(
    beta_enc: float, beta_rec: float, gamma_ft: float, start: int = 0, runs: int = RUNS, seed: int = 0
) -> Recalls:
    """Simulates up to 50 recalls of 100 items after the cue `start`. Items may repeat, and -1 follows a run's end."""
    _check(beta_enc, beta_rec, gamma_ft, runs)
    if start not in range(ITEMS):
        raise UserError(f"start must be an item from 0 to {ITEMS - 1}, not {start!r}")
    to_cues, to_retrieved = _responses(float(beta_enc), float(gamma_ft))
    # Every choice of parameters meets the same random numbers, so that a CRP changes smoothly with them.
    key = jax.random.fold_in(jax.random.key(seed), start)
    items = np.array(_recall(to_cues[start], to_retrieved, np.float32(beta_rec), key, runs))
    return np.where(np.cumsum(items == ITEMS, axis=1), STOPPED, items)


def _lag_shares(recalls: Recalls, start: int) -> ByLag:
    """Sums over the runs the share of a run's recalls that has each lag, so that a long run counts as a short one."""
    made = recalls != STOPPED
    weights = made / made.sum(1, keepdims=True).clip(1)
    lags = np.diff(recalls, prepend=start)
    near = abs(lags) <= LAGS[-1]
    return np.bincount(lags[near] - LAGS[0], weights[near], len(LAGS))


def _exact_lag_shares(beta_enc: float, beta_rec: float, start: int) -> ByLag:
    """Applies the authors' two formulas, which stand in for simulation if `gamma_ft` is 0 and `beta_rec` is 0 or 1."""
    matrix = associations(beta_enc)
    if beta_rec == 0:  # The context never moves, so recalls are independent draws.
        return np.correlate(matrix[start], matrix[start], "full")[ITEMS + LAGS]
    # Each item cues the next, so recall goes only forwards.
    shares = np.zeros(len(LAGS))
    reached = _ONE_HOT[start]
    for lag in LAGS[LAGS > 0]:
        reached = reached @ matrix
        shares[lag - LAGS[0]] = reached[:-lag] @ (matrix.diagonal(lag) / matrix[:-lag].sum(1)) / reached.sum()
    return shares


def crp_by_start(
    beta_enc: float, beta_rec: float, gamma_ft: float, runs: int, seed: int
) -> Float[np.ndarray, "start lag"]:
    """Returns a CRP for each of the first 20 items as the cue."""
    _check(beta_enc, beta_rec, gamma_ft, runs)
    crps = []
    for start in range(STARTS):
        if gamma_ft == 0 and beta_rec in (0, 1):
            shares = _exact_lag_shares(beta_enc, beta_rec, start)
        else:
            shares = _lag_shares(simulate(beta_enc, beta_rec, gamma_ft, start, runs, seed), start)
        if not shares.any():
            raise UserError(f"{runs} runs gave no recall within {LAGS[-1]} items of the last; ask for more")
        crps.append(shares / shares.sum())
    return np.array(crps)


def crp(beta_enc: float, beta_rec: float, gamma_ft: float, runs: int = RUNS, seed: int = 0) -> ByLag:
    """Returns the CRP at lags -8 to 8, which sums to 1. Each of the first 20 items is the cue of `runs` runs."""
    return crp_by_start(beta_enc, beta_rec, gamma_ft, runs, seed).mean(0)
