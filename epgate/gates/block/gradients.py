"""Is the gradient of x and of every parameter right, through the experts and through the router?"""

from functools import partial

from epgate.gates.block import forward

cases, run = partial(forward.cases, wants=True), forward.run
