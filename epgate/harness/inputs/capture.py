"""A capture with its layer's weights: checked against the model, and copied to where the ranks read them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from epgate.harness.errors import UsageError
from epgate.harness.inputs.capture_file import CaptureFile
from epgate.harness.inputs.checkpoint import Checkpoint, find_layer
from epgate.harness.inputs.files import MIB, reading
from epgate.harness.inputs.layer_weights import LayerWeights, OneExpert
from epgate.harness.inputs.models import DEFAULT_MODEL, Model, read_model
from epgate.harness.provenance.digests import digest_of
from epgate.subjects.protocols import Geometry

_SHARD_BYTES = 256 * MIB
_ANOTHER = "is it of another model? Choose the model with --model"


@dataclass(frozen=True)
class Copied:
    """Files in a run's scratch folder, and a digest of the tensors in them."""

    files: tuple[str, ...]
    sha256: str


class Capture:
    def __init__(self, file: str, checkpoint: str | None, layer: int | None, model: str | None) -> None:
        self.file = CaptureFile(Path(os.path.expanduser(file)))
        self._layer = self.file.layer if layer is None else layer
        self.checkpoint = Path(os.path.expanduser(checkpoint)) if checkpoint else None
        if model is None and self.checkpoint and (self.checkpoint / "config.json").is_file():
            model = os.path.abspath(self.checkpoint)
        self.model: Model | None = None if model is None else read_model(model)
        self._model_folder = Path(os.path.expanduser(model)) if model else None
        self.layer: int | None = None  # of the checkpoint, once its weights are found
        self._copies: dict[object, Copied] = {}

    @cached_property
    def weights(self) -> LayerWeights:
        """The checkpoint's if one is named, else the file's own, else those in the model's folder."""
        hidden, folder = self.file.sizes.get("H"), self._model_folder
        if self.checkpoint is None:
            with reading(self.file.path):
                own = LayerWeights(self.file, find_layer(self.file.names(), self._layer)[0], hidden)
            if own.experts or not (folder and any(folder.glob("*.safetensors*"))) or self._only_capture_in(folder):
                return own
            self.checkpoint = folder
        with reading(self.origin):
            source = Checkpoint(self.origin)
            prefix, self.layer = find_layer(source.names(), self._layer)
            if not (found := LayerWeights(source, prefix, hidden)).experts:
                raise UsageError("it holds no experts' weights under any name that epgate knows")
        return found

    @property
    def origin(self) -> Path:
        """Where the weights come from."""
        return self.checkpoint or self.file.path

    @cached_property
    def first_expert(self) -> OneExpert | None:
        weights = self.weights
        with reading(self.origin):
            return weights.expert(0) if weights.experts and weights.hidden else None

    def sizes(self, with_weights: bool) -> tuple[Geometry, bool]:
        """For all of the tokens. Also whether anything says how many experts there are, or only the ids hint at it."""
        file, model = self.file, self.model
        stated = {"the file": file.sizes, "the file's num_experts": {"E": file.experts} if file.experts else {}}
        if (with_weights or not model) and self.first_expert:
            stated[f"the weights of {self.origin}"] = {
                "E": self.weights.experts,
                "I": self.first_expert.down.shape[1],
            }
        if model:
            stated[f"the model {model.name}"] = dict(zip("HEKI", model.shape, strict=True))
        found: dict[str, tuple[int, str]] = {}
        for source, sizes in stated.items():
            for letter, size in sizes.items():
                if (first := found.setdefault(letter, (size, source)))[0] != size:
                    raise UsageError(
                        f"{file.path}: {letter} is {first[0]} in {first[1]}, but {size} in {source}: {_ANOTHER}"
                    )
        most = int(file.by_token["expert_ids"].max()) if "expert_ids" in file.by_token else 0
        if "E" in found and most >= found["E"][0]:
            raise UsageError(
                f"{file.path}: expert id {most} is past the {found['E'][0]} experts of {found['E'][1]}. "
                "Ids start at 0, and only -1 marks an inactive slot"
            )
        usual = dict(zip("HEKI", DEFAULT_MODEL.shape, strict=True)) | {"E": max(most + 1, file.sizes.get("K", 1))}
        hidden, experts, top_k, inner, tokens = (found[one][0] if one in found else usual[one] for one in "HEKIT")
        return Geometry(hidden, experts, top_k, inner, tokens), "E" in found

    def copy_tokens(self, scratch: Path) -> Copied:
        return self._once("tokens", scratch, iter([self.file.by_token]))

    def copy_experts(self, scratch: Path, as_stored: bool) -> Copied:
        """In their own format, or in BF16."""
        return self._once(("experts", as_stored), scratch, self._shards(as_stored))

    def copy_others(self, scratch: Path, geometry: Geometry, names: tuple[str, ...]) -> Copied:
        """The router's weights, or a shared expert's."""
        weights = self.weights
        with reading(self.origin):
            return self._once(names, scratch, iter([weights.others(geometry, names)]))

    def copy_logits(self, scratch: Path, geometry: Geometry) -> Copied:
        """From x and the router's weights."""
        weights, names = self.weights, ("w_router", *["logit_bias"] * geometry.router.linear_bias)
        with reading(self.origin):
            weight, *bias = (tensor.double() for tensor in weights.others(geometry, names).values())
        parts = [torch.nn.functional.linear(x.double(), weight, *bias) for x in self.file.by_token["x"].split(1024)]
        return self._once("logits", scratch, iter([{"logits": torch.cat(parts).float()}]))

    def _only_capture_in(self, folder: Path) -> bool:
        return all(file.resolve() == self.file.path.resolve() for file in folder.glob("*.safetensors*"))

    def _shards(self, as_stored: bool) -> Iterator[dict[str, Tensor]]:
        shard: dict[str, Tensor] = {}
        for number in range(self.weights.experts):
            with reading(self.origin):
                expert = self.weights.expert(number)
                if self.first_expert and expert.form != self.first_expert.form:
                    raise UsageError(f"experts 0 and {number} differ in their shapes, format or biases")
                shard |= {f"{name}.{number}": tensor for name, tensor in expert.tensors(as_stored).items()}
            if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES or number + 1 == self.weights.experts:
                yield shard
                shard = {}

    def _once(self, key: object, scratch: Path, shards: Iterator[dict[str, Tensor]]) -> Copied:
        """The ranks read copies, so that the digest is of the very bytes that ran."""
        if key not in self._copies:
            files, digests = list[str](), dict[str, str]()
            for shard in shards:
                shard = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in shard.items()}
                digests |= {
                    name: hashlib.sha256(one.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
                    for name, one in shard.items()
                }
                files.append(str(scratch / f"capture-{len(self._copies)}-{len(files)}.safetensors"))
                with _room_in(scratch):
                    save_file(shard, files[-1])
            self._copies[key] = Copied(tuple(files), digest_of(digests))
        return self._copies[key]


@contextmanager
def _room_in(scratch: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"The capture cannot be copied to {scratch.parent}: {error}. Set TMPDIR to a larger disk."
        ) from None
