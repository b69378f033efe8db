from epgate.subjects.adapters.transformers_moe import GroupedMM


class Untranslated(GroupedMM):
    """Hands id -1 to the library as it is."""

    def translate(self, expert_ids, weights):
        return expert_ids, weights
