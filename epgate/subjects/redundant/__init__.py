"""Expert parallelism that evens out the load by copying busy experts into spare slots on other ranks."""
