"""A brute-force rate model, written from its definitions with one loop per sum."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass
class Row:
    id: int
    start: float
    stop: float
    z: tuple
    events: tuple
    weight: float = 1.0
    offset: float = 0.0


def count_passes(row, time, period):
    """Count how often the row is at risk at this time or, with a period, at this gap."""
    if period is None:
        return int(row.start < time <= row.stop)
    return math.floor((row.stop - time) / period) - math.floor((row.start - time) / period)


def compute_gap(time, period):
    return time if period is None else time - period * (math.ceil(time / period) - 1)


def iter_slots(rows, beta, period):
    """Yield each event time or gap, with the rows' weighted events and risks there."""
    for time in sorted({compute_gap(t, period) for row in rows for t in row.events}):
        events = [
            row.weight * sum(compute_gap(t, period) == time for t in row.events) for row in rows
        ]
        risk = [
            r.weight * math.exp(np.dot(beta, r.z) + r.offset) * count_passes(r, time, period)
            for r in rows
        ]
        yield time, np.array(events), np.array(risk)


def compute_scores(rows, beta, period=None):
    """Return each row's score residual, and the information."""
    z = np.array([row.z for row in rows], float)
    residuals, information = np.zeros(z.shape), np.zeros((len(beta), len(beta)))
    for _, events, risk in iter_slots(rows, beta, period):
        centred = z - risk @ z / risk.sum()
        expected = risk * events.sum() / risk.sum()
        residuals += centred * (events - expected)[:, None]
        information += (centred.T * expected) @ centred
    return residuals, information


def fit_coefficients(rows, period=None):
    beta = np.zeros(len(rows[0].z))
    for _ in range(40):
        residuals, information = compute_scores(rows, beta, period)
        step = np.linalg.solve(information, residuals.sum(axis=0))
        beta += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-12:
            break
    return beta


def sum_by_subject(rows, values):
    ids = sorted({row.id for row in rows})
    return np.array([values[[row.id == i for row in rows]].sum(axis=0) for i in ids])


def compute_influence(rows, beta, period=None):
    residuals, information = compute_scores(rows, beta, period)
    return sum_by_subject(rows, residuals) @ np.linalg.inv(information)


def compute_baseline(rows, beta, period, pooled=False):
    """Return equation (4) at each jump, and each subject's influence on it (Theorem 2)."""
    z, b = (
        np.array([row.z for row in rows], float),
        compute_influence(rows, beta, period if pooled else None),
    )
    mean, psi, table = 0.0, np.zeros(len(b)), []
    for time, events, risk in iter_slots(rows, beta, period):
        jump = events.sum() / risk.sum()
        mean += jump
        psi = (
            psi
            + sum_by_subject(rows, events - risk * jump) / risk.sum()
            - b @ (risk @ z) / risk.sum() * jump
        )
        table.append((time, mean, psi))
    return tuple(map(np.array, zip(*table, strict=True)))
