"""The DeepEP adapters over the imitation. Their receipts bear this file's name, never DeepEP's."""

import imitation

from epgate.subjects.adapters.deepep import canonical, low_latency, normal


class Imitated:
    def __init_subclass__(cls):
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
