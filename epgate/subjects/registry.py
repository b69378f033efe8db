"""The built-in subjects by name. Nothing here imports one."""

BUILT_IN = {
    "canonical-combine": "epgate.subjects.kernels.subject:CanonicalCombine",
    "all-to-all": "epgate.subjects.transports.all_to_all:AllToAll",
}

# What `run` measures when no subject is named.
DEFAULT = [
    "canonical-combine",
    "all-to-all",
]
