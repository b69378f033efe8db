import base64
import gzip
import hashlib
import io
import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from epgate.gates.inputs.routing import route
from epgate.harness.errors import UsageError
from epgate.harness.inputs import routing_file, routing_forms, tensor_files
from epgate.harness.inputs.routing_file import RoutingFile, read_routing
from epgate.subjects.protocols import Geometry

E, K = 12, 3
RNG = np.random.default_rng(0)
IDS = RNG.random((2, 10, E)).argsort()[..., :K].copy()  # [layers, tokens, K]
LOAD = RNG.integers(1, 1000, (2, E))
TOKENS = [{"layer": layer, "topk_ids": IDS[layer, token].tolist()} for token in range(10) for layer in range(2)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(load):
    return json.dumps({"logical_count": np.asarray(load).tolist()})


@pytest.fixture
def read(tmp_path):
    def read(name, content, experts=E, top_k=K):
        path = tmp_path / name
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".safetensors":
            safetensors.torch.save_file({key: torch.as_tensor(value) for key, value in content.items()}, path)
        elif path.suffix == ".npz":
            np.savez_compressed(path, **content)
        else:
            np.save(path, content) if path.suffix == ".npy" else torch.save(content, path)
        return read_routing(path, experts, top_k)

    return read


def as_text(data):
    return base64.b64encode(data).decode()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return as_text(file.getvalue())


def sglang_response(ids, **changes):
    meta = {
        "prompt_tokens": 2,
        "completion_tokens": len(ids) - 1,
        "routed_experts": as_text(ids.astype("<i4").tobytes()),
    }
    return {"text": "", "meta_info": meta | changes}


def recorder_dump(*records):
    """Physical expert p is logical expert (p + 1) % E, and the first four have a second copy."""
    logical = (torch.arange(E + 4).expand(2, -1) + 1) % E
    return {"records": list(records), "last_physical_to_logical_map": logical}


BY_TOKEN = IDS.swapaxes(0, 1)
PHYSICAL = torch.nn.functional.pad(torch.tensor((IDS - 1) % E), (0, 8 - K), value=-1)
COUNTS = torch.tensor(np.roll(LOAD, -1, axis=1))
TRACES = {
    "per-token.pt": recorder_dump(*({"rank": 0, "topk_ids_of_layer": part} for part in PHYSICAL.split([4, 0, 6], 1))),
    "sglang.jsonl": lines(sglang_response(BY_TOKEN[:4]), sglang_response(BY_TOKEN[4:])),
    "vllm.json": json.dumps(
        {"prompt_routed_experts": BY_TOKEN[:1].tolist(), "choices": [{"routed_experts": BY_TOKEN[1:].tolist()}]}
    ),
    "vllm-base64.json": json.dumps({"choices": [{"routed_experts": as_npy(BY_TOKEN.astype(np.uint8))}]}),
    "tokens.jsonl": lines(*TOKENS),
    "misnamed.json": lines(*TOKENS),
    "tokens.jsonl.gz": gzip.compress(lines(*TOKENS).encode()),
    "metadata.jsonl": lines(
        {"type": "meta", "model_id": "m", "top_k": K, "num_experts": E},
        *(token | {"type": "route", "topk_weights": [0.5, 0.3, 0.2]} for token in TOKENS),
    ),
    "megatron.jsonl": lines(
        *(
            {"step": step, "layer": 9 + at, "rank": 0, "topk": K, "top_indices": part.tolist()}
            for at in (1, 0)
            for step, part in enumerate(np.split(IDS[at], [4, 4]))
        )
    ),
    "megatron-mtp.jsonl": lines(
        {"layer": 1, "top_indices": IDS[0].tolist()}, {"layer": 1, "mtp_idx": 0, "top_indices": IDS[1].tolist()}
    ),
    "floats.jsonl": lines(*({"layer": float(t["layer"]), "topk_ids": [*map(float, t["topk_ids"])]} for t in TOKENS)),
    "windows.jsonl": ("\n" + lines(*TOKENS)).replace("\n", "\r\n \r\n").encode("utf-16"),
    "joined.jsonl": lines(*TOKENS[:7]).encode("utf-8-sig") + lines(*TOKENS[7:]).rstrip().encode("utf-8-sig"),
    "records.json": json.dumps(TOKENS, indent=1),
    "wrapped.json": json.dumps({"meta": {"top_k": K}, "routes": TOKENS}),
    "whole.json": json.dumps({"topk_ids": IDS.tolist()}),
    "by-layer.json": json.dumps({"2": IDS[0].tolist(), "10": {"topk_ids": IDS[1].tolist()}}),
    "layers-first.npy": IDS.astype(np.uint8),
    "tokens-first.npy": np.asfortranarray(IDS.swapaxes(0, 1).astype(">i4")),
    "dense-layers.npz": {"routed_experts": np.stack([0 * IDS[0], IDS[0], 0 * IDS[0] - 1, IDS[1]], axis=1)},
    "bare.pt": torch.tensor(IDS),
    "list.pt": [torch.tensor(layer) for layer in IDS],
    "named.pt": {"topk_ids": torch.tensor(IDS).int(), "topk_weights": torch.ones(2, 10, K).bfloat16()},
    "named.safetensors": {
        "layers.2.topk_ids": IDS[0],
        "layers.10.topk_ids": IDS[1],
        "layers.2.topk_weights": torch.ones(10, K).bfloat16(),
    },
}
TABLES = {
    "per-pass.pt": recorder_dump(
        {"global_physical_count": torch.cat([COUNTS - 1, 0 * COUNTS[:, :4]], 1)},
        {"global_physical_count": torch.cat([torch.zeros(2, 4), torch.ones(2, E)], 1).int()},
    ),
    "sglang.json": table(LOAD),
    "floats.json": table(LOAD.astype(float)).encode("utf-8-sig"),
    "dense-layers.json": table([0 * LOAD[0], LOAD[0], 0 * LOAD[0], LOAD[1]]),
    "steps.json": table([LOAD - 1, LOAD * 0, LOAD * 0 + 1]),
    "layers.jsonl": lines(*({"layer": at, "logical_count": load.tolist()} for at, load in enumerate(LOAD))),
    "sglang.pt": {"rank": 0, "logical_count": torch.tensor(np.stack([LOAD - 1, LOAD * 0 + 1])), "rate": None},
    "bare.npy": LOAD.astype(np.float32),
    "named.safetensors": {"logical_count": LOAD},
}


@pytest.mark.parametrize("name", TRACES)
def test_every_form_of_a_trace_reads_the_same(read, name):
    draws, _ = read(name, TRACES[name]).draws(10, 100)
    assert [(d.routing, d.number, d.ids, d.load) for d in draws] == [(name, n, IDS[n].tolist(), None) for n in (0, 1)]


@pytest.mark.parametrize("name", TABLES)
def test_every_form_of_a_table_reads_the_same(read, name):
    draws, sentence = read(name, TABLES[name]).draws(100, 100)
    assert [(draw.ids, draw.load) for draw in draws] == [(None, load) for load in LOAD.tolist()]
    assert "2 of the load table's 2" in sentence


def test_the_digest_is_of_the_bytes(read):
    data = TRACES["windows.jsonl"]
    assert read("a.jsonl", data).sha256 == hashlib.sha256(data).hexdigest()


def test_draws_reach_the_ranks(read):
    geometry = Geometry(8, E, K, 8, 3)
    (draw,), _ = read("a.jsonl", lines([1, -1, 2], [-1, -1, -1], [11, 0, 5])).draws(6, 4)
    assert route(draw, geometry, 2, 0).ids.tolist() == [[1, -1, 2], [-1, -1, -1], [11, 0, 5]] * 2
    (draw,), _ = read("a.json", table([0, 5, 0, 900, 1] + [0] * 7)).draws(6, 4)
    assert np.sort(route(draw, geometry, 2, 0).ids).tolist() == [[1, 3, 4]] * 6


def second_line(ids):
    return lines(TOKENS[0], {"layer": 0, "topk_ids": ids})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "empty"),
        ("a.json", json.dumps(sglang_response(BY_TOKEN, prompt_tokens=5)), "must divide"),
        ("a.json", json.dumps(sglang_response(BY_TOKEN, routed_experts="é?")), "not base64"),
        ("a.json", json.dumps(sglang_response(BY_TOKEN, routed_experts_dtype="O")), "routed_experts_dtype"),
        ("a.pt", recorder_dump({"topk_ids_of_layer": PHYSICAL + E}), "does not fit"),
        ("a.pt", recorder_dump({"rank": 0}), "global_physical_count must be"),
        ("a.jsonl", "\ufeff\r\n\r\n", "empty"),
        ("a.jsonl", lines({"type": "meta"}, {"type": "summary"}), "no routing"),
        ("a.json", '{"topk_ids": []}', "no routing"),
        ("a.jsonl", second_line([1, 2]), "line 2: .*2 ids a token.*top-k is 3"),
        ("a.jsonl", "\n\n" + second_line([1, 2, E]), "line 4 .*id 12 is past the model's 12"),
        ("a.jsonl", second_line([1, 2, -2]), "line 2 .*id -2 is negative"),
        ("a.jsonl", second_line([1, 2, 1]), "line 2 .*id 1 is chosen twice"),
        ("a.jsonl", second_line([1, 2, 3.5]), r"line 2: topk_ids\[2\] is 3.5"),
        ("a.jsonl", second_line([1, 2, float("nan")]), r"line 2: topk_ids\[2\] is nan"),
        ("a.jsonl", second_line([0, 2, True]), r"line 2: topk_ids\[2\] is true"),
        ("a.jsonl", second_line([1, None, 3]), r"line 2: topk_ids\[1\] is null"),
        ("a.jsonl", second_line([1, 2, 1 << 70]), "line 2: .*64 bits"),
        ("a.jsonl", lines(TOKENS[0], TOKENS[1] | {"layer": "n/a"}), "line 2: layer must be"),
        ("a.jsonl", second_line([]), "line 2: .*0 ids a token"),
        ("a.jsonl", second_line("1,2,3"), "line 2: topk_ids must be a list"),
        ("a.jsonl", second_line([[1, 2, 3], [1, 2]]), "line 2: .*row 1 has 2"),
        ("a.jsonl", lines(*TOKENS)[:-5], "line 20, .*not valid JSON"),
        ("a.jsonl", lines(TOKENS[0], {"layer": 0, "ids": [1, 2, 3]}), "line 2: expected topk_ids"),
        ("a.jsonl", lines(TOKENS[0], {"layer": 0, "topk": K}), "line 2: expected topk_ids"),
        ("a.jsonl", lines({"layer": 0, "ids": [1, 2, 3]}, *TOKENS), "line 1: expected topk_ids"),
        ("a.jsonl", lines(TOKENS[0], {"logical_count": LOAD[0].tolist()}), "line 2: .*mixes"),
        ("a.jsonl", lines({"num_experts": 8}, *TOKENS), "line 1: num_experts is 8.*another model"),
        ("a.jsonl", lines({"meta": {"top_k": 2}}, *TOKENS), "line 1: top_k is 2"),
        ("a.jsonl", lines([-1] * K, [-1] * K), "no layer routes any token"),
        ("a.json", table(LOAD[:, :8]), "8 loads a layer.*12 experts"),
        ("a.json", table(-LOAD), "layer 0: expert 0 has a negative load"),
        ("a.json", table(LOAD + 0.5), r"logical_count\[0\]\[0\] is .*whole numbers"),
        ("a.json", table(LOAD * np.inf), "is inf"),
        ("a.json", table(0 * LOAD), "every load is 0"),
        ("a.json", table([LOAD[0], [7, 7] + [0] * 10]), "layer 1: only 2 experts have any load"),
        ("a.json", json.dumps({"physical_to_logical_map": LOAD.tolist()}), "expected topk_ids"),
        ("a.csv", "layer,expert\n0,1\n", "line 1: .*routing is JSON"),
        ("a.npy", IDS[..., :2], r"shape \[2, 10, 2\]"),
        ("a.npy", IDS[None], "three axes"),
        ("a.npy", LOAD > 5, "bool"),
        ("a.npy", IDS.astype(np.uint64) - 1, "64 bits"),
        ("a.npz", {"this": IDS, "that": IDS}, "expected topk_ids"),
        ("a.npy", b"\x93NUMPY\x01\x00", "cannot be read as .npy"),
        ("a.safetensors", b"\xff" * 20, "cannot be read as .safetensors"),
        ("a.pt", b"PK\x03\x04", "cannot be read as .pt"),
        ("a.pt", torch.zeros(1, 1).expand(1 << 40, K), "limit"),
        ("a.jsonl.gz", TRACES["tokens.jsonl.gz"][:-20], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_refusals_name_the_file_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        read(name, content)


def test_a_long_trace_of_a_smaller_model_is_refused_unless_it_says_otherwise(read):
    trace = lines(*TOKENS * 10)
    assert read("a.jsonl", trace).is_trace
    assert read("short.jsonl", lines(*TOKENS), experts=24).is_trace
    assert read("hot.jsonl", lines(*[[0, 1, 2]] * 500), experts=24).is_trace
    assert read("stated.jsonl", lines({"num_experts": 24}) + trace, experts=24).is_trace
    with pytest.raises(UsageError, match="another model, of 12 experts"):
        read("a.jsonl", trace, experts=24)


@pytest.mark.parametrize("name", ["a.pt", "bare.pt", "a.npy", "a.npz", "a.pkl"])
def test_no_pickle_runs(read, tmp_path, name):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    boxed = np.array([MakesFolder()])
    content = {"a.pt": MakesFolder(), "a.npy": boxed, "a.npz": {"topk_ids": boxed}}.get(name)
    with pytest.raises(UsageError, match="pickle"):
        read(name, pickle.dumps(MakesFolder()) if content is None else content)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("module", "limit", "name", "content"),
    [
        (routing_file, "MAX_BYTES", "a.jsonl", lines(*TOKENS * 10)),
        (routing_file, "MAX_BYTES", "a.jsonl.gz", gzip.compress(lines(*TOKENS * 10).encode())),
        (routing_file, "MAX_JSON_BYTES", "a.json", json.dumps(TOKENS * 10)),
        (tensor_files, "MAX_BYTES", "a.npz", {"topk_ids": np.tile(IDS, (1, 50, 1))}),
        (routing_forms, "MAX_VALUES", "a.npy", np.tile(IDS, (1, 50, 1))),
    ],
    ids=["file", "gzip", "document", "zip", "values"],
)
def test_size_limits(read, monkeypatch, module, limit, name, content):
    assert read(name, content).is_trace
    monkeypatch.setattr(module, limit, 1000)
    with pytest.raises(UsageError, match=r"limit|at most"):
        read(name, content)


def test_only_a_regular_file_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("", "folder"), ("pipe", "not a regular file"), ("missing", "No such file")):
        with pytest.raises(UsageError, match=message):
            read_routing(tmp_path / name, E, K)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(2, 8), st.integers(1, 20), st.data())
def test_draws_are_distinct_slices_spread_over_layers_with_the_most_skewed(lengths, tokens, most, data):
    layers = [100 * layer + np.arange(length)[:, None] for layer, length in enumerate(lengths)]
    hot = layers[data.draw(st.integers(0, len(layers) - 1))]
    start = tokens * data.draw(st.integers(0, (len(hot) - 1) // tokens))
    hot[start : start + 2] = hot[start]
    draws, sentence = RoutingFile("f", "", True, tuple(layers)).draws(tokens, most)
    slices = [np.resize(np.roll(ids, -at), (tokens, 1)).tolist() for ids in layers for at in range(0, len(ids), tokens)]
    assert [draw.ids for draw in draws] == [ids for ids in slices if ids in [draw.ids for draw in draws]]
    assert [draw.number for draw in draws] == list(range(min(most, len(slices))))
    assert len(Counter(draw.ids[0][0] // 100 for draw in draws)) == min(most, len(layers))
    assert len(hot) == start + 1 or hot[start : start + 2].tolist() in [draw.ids[:2] for draw in draws]
    assert f"of the trace's {sum(lengths)} tokens" in sentence


def test_few_tokens_of_many_layers_are_not_misread_in_silence(read):
    assert "by a guess" in read("a.npy", IDS).draws(4, 4)[1]
    with_dense_layer = read("a.npy", np.concatenate([0 * IDS[:, :1], IDS], axis=1))
    assert [layer.tolist() for layer in with_dense_layer.layers] == BY_TOKEN.tolist()
    assert "guess" not in with_dense_layer.draws(4, 4)[1]


def test_a_trace_is_replayed_at_the_size_asked_for(read):
    file = read("a.npy", IDS[0])
    (draw,), sentence = file.draws(25, 8)
    assert draw.ids == (IDS[0].tolist() * 3)[:25]
    assert "10 of the trace's 10 tokens" in sentence and "repeated to fill batches of 25" in sentence
    draws, sentence = file.draws(2, 3)
    assert len(draws) == 3 and "6 of the trace's 10 tokens" in sentence and "repeated" not in sentence


def test_the_most_skewed_layer_of_a_table_is_judged_by_share(read):
    load = np.full((9, E), 1000)
    load[6] = [50] + [1] * (E - 1)
    draws, sentence = read("a.json", table(load)).draws(8, 3)
    assert [draw.load for draw in draws] == load[[0, 6, 8]].tolist()
    assert "3 of the load table's 9" in sentence


KEYS = st.sampled_from(
    [
        "topk_ids",
        "logical_count",
        "layer",
        "meta",
        "top_k",
        "type",
        "choices",
        "meta_info",
        "routed_experts",
        "0",
        "1",
        "²",
        "x",
    ]
)
JSON = st.recursive(
    st.sampled_from([None, True, "x", -1, 0, 1, 2, 0.5, 1e300, 1 << 63, [0, 1, 2], [1] * E]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.lists(JSON, min_size=1, max_size=3))
def test_any_json_is_usable_or_refused(read, records):
    try:
        draws, _ = read("a.jsonl", lines(*records)).draws(4, 4)
    except UsageError:
        return
    assert draws
    for draw in draws:
        ids = route(draw, Geometry(8, E, K, 8, 2), 2, 0).ids
        assert ids.min() >= -1 and ids.max() < E
