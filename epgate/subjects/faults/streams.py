"""Transports that combine on a CUDA stream of their own, with and without the two waits that this needs."""

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.faults import fault, sound
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.all_to_all import AllToAll
from epgate.subjects.transports.routes import Handle


@sound
class OwnStream(AllToAll):
    limits = {"devices": ("cuda",), "backward": False}
    features = ()
    waits_for_caller = True
    makes_caller_wait = True

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        super().__init__(group, geometry, device)
        self.stream = torch.cuda.Stream(device)

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        caller = torch.cuda.current_stream()
        if self.waits_for_caller:
            self.stream.wait_stream(caller)
        with torch.cuda.stream(self.stream):
            summed = super().combine(rows.clone(), handle)  # staged first, as for a link
            out = torch.zeros_like(summed)
            torch.cuda._sleep(40_000_000)  # a slow link
            out.copy_(summed)
        if self.makes_caller_wait:
            caller.wait_stream(self.stream)
        out.record_stream(caller)
        return out


@fault("delayed-stream")
class ReadsTooEarly(OwnStream):
    """Its stream starts before the caller's has written the rows."""

    waits_for_caller = False


@fault("delayed-stream")
class ReturnsTooEarly(OwnStream):
    """The caller's stream never waits for the event that ends the combine."""

    makes_caller_wait = False
