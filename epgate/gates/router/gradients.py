"""Is the gradient of the logits right for the experts that the router chose?"""

from functools import partial

from epgate.gates.router import choice

cases, run = partial(choice.cases, wants=True), choice.run
