from epgate.subjects.adapters.vllm.experts import FusedExperts


class WithInactiveSlots(FusedExperts):
    """Hands id -1 to the library."""

    limits = {**FusedExperts.limits, "inactive_slots": True}
    lowest_id = -1
