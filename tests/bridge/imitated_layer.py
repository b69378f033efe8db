"""`deepep-bridge` over the imitation of DeepEP."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "deepep"))

import imitated

from epgate.subjects.bridge.deepep import DeepEPBridge, StrictDeepEPBridge


class Layer(DeepEPBridge):
    deepep_class = imitated.Canonical


class Strict(StrictDeepEPBridge):
    deepep_class = imitated.Canonical
    limits = imitated.Canonical.limits
