"""The DeepEP adapters over the imitation. Their receipts bear this file's name, never DeepEP's."""

from contextlib import nullcontext
from unittest import mock

import imitation
import imitation_v2

from epgate.subjects.adapters.deepep import canonical, low_latency, normal, token_rows
from epgate.subjects.adapters.deepep.v2 import canonical as canonical_v2
from epgate.subjects.adapters.deepep.v2 import compiling, native


class Imitated:
    def __init_subclass__(cls):
        if hasattr(cls, "limits"):
            cls.limits = {**cls.limits, "devices": ("cpu",)}

    @staticmethod
    def load():
        return imitation

    @classmethod
    def unavailable(cls, device, world, geometry):
        return None


class Normal(Imitated, normal.Normal):
    pass


class NormalFP8(Imitated, normal.NormalFP8):
    pass


class NormalUE8M0(Imitated, normal.NormalUE8M0):
    pass


class TokenRows(Imitated, token_rows.TokenRows):
    pass


class Canonical(Imitated, canonical.Canonical):
    pass


class LowLatency(Imitated, low_latency.LowLatency):
    pass


class LowLatencyFP8(Imitated, low_latency.LowLatencyFP8):
    pass


class LowLatencyPow2(Imitated, low_latency.LowLatencyPow2):
    pass


class LowLatencyUE8M0(Imitated, low_latency.LowLatencyUE8M0):
    pass


class LowLatencyLogFMT(Imitated, low_latency.LowLatencyLogFMT):
    pass


class ImitatedV2(Imitated):
    @staticmethod
    def load():
        return imitation_v2

    @classmethod
    def prepare_for(cls, group, geometries, device, **options):
        with mock.patch.object(compiling, "_recorded", nullcontext), mock.patch("torch.cuda.current_stream"):
            super().prepare_for(group, geometries, device, **options)


class V2(ImitatedV2, native.V2):
    pass


class V2FP8(ImitatedV2, native.V2FP8):
    pass


class V2UE8M0(ImitatedV2, native.V2UE8M0):
    pass


class Expanded(ImitatedV2, native.Expanded):
    pass


class ExpandedFP8(ImitatedV2, native.ExpandedFP8):
    pass


class SingleReduction(ImitatedV2, native.SingleReduction):
    pass


class V2Canonical(ImitatedV2, canonical_v2.Canonical):
    pass
