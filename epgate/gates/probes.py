"""A few fixed tokens, placed among others, whose sums show any change of order."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import random_batch
from epgate.gates.combine_flight import CombineFlight
from epgate.gates.core.check import raw
from epgate.gates.core.context import RankContext
from epgate.gates.round_trip import fly, new_flight
from epgate.gates.routing import Ints, Routes
from epgate.gates.witnesses import witnesses

PROBES = 4


class Probes:
    def __init__(self, trial: RankContext, subject: Any, limit: str, *, exact_in_fp32: bool = False) -> None:
        self.trial, self.subject = trial, subject
        geometry = trial.geometry
        family = "below-one" if exact_in_fp32 else "cancelling"
        self.terms, self.weights = witnesses(family, PROBES, geometry.top_k, geometry.hidden, trial.seed)
        if exact_in_fp32:  # 8 bits by 4, over five binades
            self.weights = (self.weights * 16).floor() / 16
        self.hint = f'If that is meant, declare limits = {{"{limit}": False}}'
        self.first: dict[int, Tensor] = {}

    def send(self, how: str, routes: Routes, probe_of: Ints) -> None:
        """Send `routes`, in which token t is probe `probe_of[t]` unless that is -1, and compare with earlier sends."""
        trial = self.trial
        trial.check.step += 1
        plain = random_batch(trial.scene.reseeded(trial.check.step), routes)
        chosen, lookup = torch.from_numpy(probe_of >= 0), fields.table(self.terms)
        batch = replace(
            plain,
            weights=torch.where(chosen[:, None], self.weights[probe_of], plain.weights),
            outputs=fields.either(chosen, lambda tokens, slots: lookup(probe_of[tokens], slots), plain.outputs),
            literal=True,
        )
        flight = new_flight(trial, self.subject, batch)
        if isinstance(flight, CombineFlight):
            flight.layout = "by expert"  # a free order may follow a token's own rows, so those keep their order
        fly(flight)
        mine = probe_of[flight.span]
        for token in np.flatnonzero(mine >= 0):
            row = flight.out[token].to("cpu", copy=True)
            if (first := self.first.setdefault(int(mine[token]), row)) is not row:
                what = f"the output of token {token}, the same as before but {how},"
                trial.check.bits("combine", what, row, first, lambda at: f"column {at[0]}", explain=lambda _: self.hint)
        trial.tick()

    def publish(self) -> None:
        """For the supervisor to compare between ranks."""
        for probe, row in self.first.items():
            digest = hashlib.sha256(raw(row).numpy().tobytes()).hexdigest()[:12]
            self.trial.facts[f"the digest of one and the same token's output (probe {probe})"] = digest
