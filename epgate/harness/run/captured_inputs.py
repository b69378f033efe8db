"""What a subject is given of a capture in one setting, and how its receipt says so."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from epgate.harness.inputs.capture import Capture, Copied
from epgate.harness.inputs.stored_weights import SAME_BYTES
from epgate.harness.provenance.digests import digest_of
from epgate.harness.provenance.privacy import encodable
from epgate.harness.views.text import count
from epgate.oracles.experts import BY_EXPERT
from epgate.receipts import schema
from epgate.subjects.declaration import FORMED
from epgate.subjects.protocols import Geometry, block_shapes


class CapturedInputs:
    def __init__(self, capture: Capture, kind: str, geometry: Geometry, tokens: int, scratch: Path | None) -> None:
        """For the first so many `tokens`. Without a `scratch` folder nothing will run, and nothing is copied."""
        self._capture, self._kind, self._geometry, self._scratch = capture, kind, geometry, scratch
        self._expert = capture.first_expert if kind in FORMED else None
        self._seeded = kind in FORMED and not self._expert
        self._makes_logits = kind == "router" and "logits" not in capture.file.by_token
        self._weights = self._copy_weights(scratch) if scratch else []
        checkpoint = capture.checkpoint if self._weights else None
        digests = {str(at): one.sha256 for at, one in enumerate(self._weights)}
        self.record = schema.Capture(
            name=encodable(capture.file.path.name),
            sha256=capture.file.sha256,
            tokens=tokens,
            weights="seeded" if self._seeded else "checkpoint" if checkpoint else "capture" if digests else None,
            weights_sha256=digest_of(digests) if digests else None,
            checkpoint=encodable(os.path.basename(os.path.abspath(checkpoint))) if checkpoint else None,
            layer=capture.layer if checkpoint else None,
        )

    @property
    def digest(self) -> str:
        """It is not the file's, so a policy that names the file as a routing is not met by it."""
        return digest_of({"capture": self.record.sha256, "weights": self.record.weights_sha256 or ""})

    @property
    def params(self) -> dict[str, Any]:
        copies = [self._capture.copy_tokens(self._scratch), *self._weights] if self._scratch else []
        return {
            "captured": True,
            "files": [file for one in copies for file in one.files],
            "batch": "experts" if self._kind == "layer" else self._kind,
            "literal": True,
            "seeded": self._seeded,
            "quantise": not self._as_stored,
        }

    def sentences(self) -> list[str]:
        """What ran, and how it differs from the real run."""
        record, file, format = self.record, self._capture.file, self._geometry.format
        part = f"the first {record.tokens} of " if record.tokens < file.sizes["T"] else ""
        layer = "" if record.layer is None else f"layer {record.layer} of "
        origins = {
            "capture": "the layer's weights are the file's",
            "checkpoint": f"the layer's weights are those of {layer}{record.checkpoint}",
            "seeded": "it holds no expert weights, so they are random ones: for the real ones give the --checkpoint",
        }
        found = [f"judged on {part}its {count(file.sizes['T'], 'token')}"]
        found += [origins[record.weights]] if record.weights else []
        if self._expert and not self._as_stored:
            found.append(f"epgate turned the experts from {self._expert.format} into {format}")
        found += ["the logits are worked out from x"] * self._makes_logits
        narrowed = [*file.narrowed, *["the layer's weights"] * bool(self._weights and self._capture.weights.narrowed)]
        return found + [f"rounded to BF16: {', '.join(narrowed)}"] * bool(narrowed)

    @property
    def _as_stored(self) -> bool:
        own = self._expert.format if self._expert else self._geometry.format
        return self._geometry.format in SAME_BYTES.get(own, (own,))

    def _copy_weights(self, scratch: Path) -> list[Copied]:
        """All that the subject gets of the layer's parameters, or that its logits were worked out from."""
        capture, geometry = self._capture, self._geometry
        if self._kind == "router":
            found = [capture.copy_others(scratch, geometry, ("router_bias",))] if geometry.router.bias else []
            if self._makes_logits and capture.model:
                found.append(capture.copy_logits(scratch, replace(geometry, router=capture.model.form.router)))
            return found
        found = [capture.copy_experts(scratch, self._as_stored and geometry.format != "bf16")] if self._expert else []
        if self._kind == "block":
            names = tuple(name for name in block_shapes(geometry) if name not in BY_EXPERT)
            found.append(capture.copy_others(scratch, geometry, names))
        return found
