"""Where a model may come from, and what a bad model or a wrong feed is told."""

import os
import re
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import convengine as ce
import convengine.onnx as ceo
from convengine.onnx import importer
from tests.onnx_models import assert_agrees, load, model_of, node
from tests.support import normal
from tests.test_limits import doubling_model

X, FEEDS = {"x": ["n", 4, "h", 6]}, {"x": normal(2, 4, 5, 6)}
W = {"w": normal(8, 4, 3, 3), "b": normal(8)}


def plain(*more, **attributes):
    return model_of([node("Conv", "x,w,b", "y", name="stem", **attributes), *more], X, "y", W)


def staged():
    return model_of([node("Conv", "x,w,b", "a"), node("Floor", "a", "y")], X, "y", W)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    proto, path = plain(), tmp_path / "model.onnx"
    data, expected = proto.SerializeToString(), assert_agrees(proto, FEEDS).run(None, FEEDS)
    path.write_bytes(data)
    models = [load(source) for source in (path, str(path), data, bytearray(data), memoryview(data))]
    path.write_bytes(b"")  # A model does not depend on its file.
    for model in models:
        np.testing.assert_array_equal(model.run(None, FEEDS), expected)
    assert proto.SerializeToString() == data


def test_tensors_may_be_typed_lists_sparse_or_in_nodes():
    bias = helper.make_sparse_tensor(
        helper.make_tensor("b", 1, [2], [1, 2]),
        helper.make_tensor("i", onnx.TensorProto.INT64, [2], [1, 6]),
        [8],
    )
    nodes = [
        node("Constant", "", "k", value_floats=[2.0]),
        node("Conv", "x,w,b", "a"),
        node("Mul", "a,k", "y"),
    ]
    del nodes[0].input[:]
    proto = model_of(nodes[::-1], X)  # The order is wrong too, which ONNX Runtime forgives.
    proto.graph.initializer.append(helper.make_tensor("w", 1, W["w"].shape, W["w"].ravel()))
    proto.graph.sparse_initializer.append(bias)
    assert_agrees(proto, FEEDS)


def test_functions_are_inlined():
    body = [node("Conv", "p,q", "r"), node("Relu", "r", "s")]
    block = helper.make_function("own", "Block", "pq", "s", body, [helper.make_opsetid("", 17)])
    assert_agrees(model_of([node("Block", "x,w", "y", domain="own")], X, "y", W, functions=[block]), FEEDS)


def test_loading_holds_one_copy_of_the_weights(tmp_path):
    w = normal(2048, 1024)
    onnx.save(
        model_of([node("Gemm", "x,w", "y", transB=1)], {"x": ["n", 1024]}, "y", {"w": w}), tmp_path / "m"
    )
    load(plain())
    tracemalloc.start()
    try:
        load(tmp_path / "m")
        assert w.nbytes < tracemalloc.get_traced_memory()[1] < 1.3 * w.nbytes
    finally:
        tracemalloc.stop()


def test_inputs_and_outputs_are_described_and_outputs_are_chosen_by_name():
    nodes = [node("Conv", "x,w,b", "y"), node("Shape", "y", "s"), node("Add", "y,z", "t")]
    proto = model_of(nodes, X | {"z": [None], "w": [8, 4, 3, 3]}, "y,s,t,x,b,y", W)
    proto.graph.output[1].CopyFrom(helper.make_tensor_value_info("s", onnx.TensorProto.INT64, [4]))
    feeds = FEEDS | {"z": normal(4)}
    model = load(proto)
    assert [(each.name, each.shape, each.type) for each in (*model.get_inputs(), model.get_outputs()[1])] == [
        ("x", ["n", 4, "h", 6], "tensor(float)"),
        ("z", [None], "tensor(float)"),
        ("s", [4], "tensor(int64)"),
    ]
    y, shape, total, x, bias, _ = model.run(None, feeds)
    assert shape.tolist() == [2, 8, 3, 4]
    np.testing.assert_allclose(total, y + feeds["z"], rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(x, feeds["x"])
    assert not np.shares_memory(x, feeds["x"])
    bias[:] = 0
    np.testing.assert_array_equal(model.run(["b", "s"], feeds)[0], W["b"])


def external(folder, proto, **entries):
    """Saves the model with its weights in weights.bin, and then changes what it says of those."""
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, path, save_as_external_data=True, **options)
    proto = onnx.load(path, load_external_data=False)
    for tensor in (*proto.graph.initializer[:1], *(a.t for n in proto.graph.node for a in n.attribute)):
        for entry in tensor.external_data:
            entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("make", [plain, staged])
def test_external_data_is_read_from_the_models_folder(make, tmp_path):
    path = external(tmp_path / "own", make())
    np.testing.assert_array_equal(load(path).run(None, FEEDS), load(make()).run(None, FEEDS))
    with pytest.raises(ce.ConfigError, match="load it by its path"):
        load(path.read_bytes())


def test_a_download_caches_links_are_followed(tmp_path):
    external(tmp_path / "blobs", plain())
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert load(tmp_path / "snapshot" / "model.onnx").run(None, FEEDS)[0].shape == (2, 8, 3, 4)


@pytest.mark.parametrize("way", ["../other/weights.bin", "absolute", "link.bin", "linked/weights.bin"])
def test_external_data_may_not_leave_the_folder(way, tmp_path):
    outside = external(tmp_path / "other", plain()).with_name("weights.bin")
    path = external(tmp_path / "own", plain(), location=outside if way == "absolute" else way)
    (tmp_path / "own" / "link.bin").symlink_to(outside)
    (tmp_path / "own" / "linked").symlink_to(outside.parent)
    with pytest.raises(ce.ConfigError, match=r"tensor 'w': .* lies outside the model's folder"):
        load(path)


def test_a_foreign_nodes_external_data_is_held_to_the_folder_too(tmp_path):
    odd = node("Odd", "x", "y", domain="own", table=numpy_helper.from_array(normal(4), "t"))
    with pytest.raises(ce.ConfigError, match="lies outside the model's folder"):
        load(external(tmp_path / "own", model_of([odd], X), location="../weights.bin"))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "'absent.bin' cannot be read: No such file"),
        ({"location": "pipe"}, "is not a plain file"),
        ({"location": ""}, "is not a plain file"),
        ({"offset": 10**6}, "which has 1184"),
        ({"offset": -4}, "bytes -4 to"),
        ({"offset": "some"}, "'some'"),
        ({"length": 8}, "it has 8 bytes; expected 1152"),
    ],
)
def test_bad_external_data_is_named(entries, message, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ce.ConfigError, match=message):
        load(external(tmp_path, plain(), **entries))


def changed(change):
    proto = plain()
    change(proto)
    return proto


def extended(op, inputs="y", **attributes):
    return model_of(
        [node("Conv", "x,w", "y"), node(op, inputs, "z", **attributes)], X, "z", W | {"s": [7, -2]}
    )


BAD_MODELS = {
    "cannot be read as an ONNX model": b"no model",
    "no graph with an output": b"",
    "is cut short": plain().SerializeToString()[:-700],
    "limit of 1,000,000 nodes": doubling_model(40),
    "limit of 64 levels": doubling_model(100),
    "which opset": changed(lambda m: m.ClearField("opset_import")),
    "'w': it has 1152 bytes; expected 316659348799488": changed(
        lambda m: m.graph.initializer[0].dims.append(2**38)
    ),
    "'w': its shape is": changed(lambda m: m.graph.initializer[0].dims.extend([-1, -1])),
    "'w': 99 is not one of ONNX's element types": changed(
        lambda m: setattr(m.graph.initializer[0], "data_type", 99)
    ),
    "'x' has no type": changed(lambda m: m.graph.input[0].ClearField("type")),
    "no node computes the output 'z'": changed(lambda m: m.graph.output.add(name="z")),
    "'y' is defined twice": plain(node("Relu", "x", "y")),
    "reads 'q', which nothing defines": plain(node("Relu", "q", "r")),
    "cycle": plain(node("Relu", "q", "r"), node("Relu", "r", "q")),
    "'stem'.*8 channels": plain(group=2),
    "'stem'.*stride is 0": plain(strides=[0, 1]),
    "'stem'.*stride is 4294967296": plain(strides=[2**32, 1]),
    "'stem'.*strides has 3 items": plain(strides=[1, 1, 1]),
    "'stem'.*strides is not of type INTS": plain(strides=1.5),
    "'stem'.*padding is -1": plain(pads=[-1] * 4),
    "'stem'.*kernel_shape": plain(kernel_shape=[5, 5]),
    "'stem'.*too small": plain(dilations=[1, 9]),
    "Softmax 'z'.*axis 4": extended("Softmax", axis=4),
    "Concat 'z'.*axis is missing": extended("Concat", "y,y"),
    "Add 'z'.*do not broadcast": extended("Add", "y,x"),
    "Add 'z'.*1 inputs": extended("Add"),
    "Reshape 'z'.*cannot be reshaped": extended("Reshape", "y,s"),
    "Reshape 'z'.*input 1 is missing": extended("Reshape"),
    "Transpose 'z'": extended("Transpose", perm=[0, 0, 1, 2]),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_is_refused_with_its_cause(message):
    with pytest.raises(ce.ConfigError, match=message):
        load(BAD_MODELS[message])


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "large.onnx").touch()
    os.truncate(tmp_path / "large.onnx", 2**36)
    for arguments, options, kind, message in [
        ([tmp_path / "absent.onnx"], {}, ce.ConfigError, "absent.onnx: No such file"),
        ([tmp_path], {}, ce.ConfigError, "Is a directory"),
        ([tmp_path / "large.onnx"], {}, ce.ConfigError, "limit of 2048 MiB"),
        ([3], {}, ce.ArgumentTypeError, "source is 3"),
        ([plain(), "engine"], {}, ce.ArgumentTypeError, "engine is 'engine'"),
        ([plain()], {"device": "cuda:99"}, ce.UnavailableError, "cuda|CUDA"),
    ]:
        with pytest.raises(kind, match=message):
            ceo.load(*arguments, **options)


def test_constants_that_double_are_not_computed_at_load():
    nodes = [node("Concat", f"c{n},c{n}", f"c{n + 1}", axis=0) for n in range(40)]
    proto = model_of([*nodes, node("Shape", "c40", "y")], X, "y", {"c0": np.ones(1, np.int8)})
    assert load(proto).run(None, FEEDS)[0].tolist() == [2**40]


def test_the_constants_that_a_model_computes_are_bounded(monkeypatch):
    monkeypatch.setattr(importer, "MAX_ONNX_BYTES", 2**20)
    nodes = [node("ConstantOfShape", "count", "c0"), *(node("Neg", f"c{n}", f"c{n + 1}") for n in range(8))]
    with pytest.raises(ce.ConfigError, match=r"Neg 'c4'.*past the limit of 1 MiB"):
        load(model_of(nodes, X, "c8", {"count": [2**16]}))


def test_a_model_of_fixed_size_is_explained_before_it_has_run():
    fixed = model_of([node("Conv", "x,w", "y", name="stem")], {"x": [1, 4, 5, 6]}, "y", W)
    assert re.search(r"stem .* conv float32 x=1x4x5x6", load(fixed).explain())
    assert "until it has run" in load(plain()).explain()


def test_a_spoilt_file_loads_or_raises_one_of_our_errors(seed):
    nodes = [node("Conv", "x,w", "a", pads=[1] * 4), node("Shape", "a", "s"), node("Resize", "a,,,s", "r")]
    nodes += [node("MaxPool", "r", "p", kernel_shape=[2, 2]), node("Flatten", "p", "y", axis=1)]
    data, random = (
        model_of(nodes, X, "y", {"w": normal(1, 4, 1, 1)}).SerializeToString(),
        np.random.default_rng(seed),
    )
    refusals = 0
    for _ in range(400):
        spoilt = bytearray(data)
        spoilt[random.integers(len(data))] = random.integers(256 if random.integers(2) else 8)
        try:
            load(spoilt).run(None, FEEDS)
        except ce.ConvEngineError:
            refusals += 1
    assert 100 < refusals < 400


@pytest.mark.parametrize("make", [plain, staged])
@pytest.mark.parametrize(
    ("names", "feeds", "kind", "message"),
    [
        (None, {}, ce.ArgumentError, "input 'x' is missing"),
        (None, FEEDS | {"xx": 1}, ce.ArgumentError, "no input 'xx'. Did you mean 'x'"),
        (None, [FEEDS["x"]], ce.ArgumentTypeError, "expected a dict"),
        (None, {"x": [1.0]}, ce.ArgumentTypeError, "input 'x'.*list"),
        (None, {"x": FEEDS["x"].astype(float)}, ce.ArgumentTypeError, "float64; expected float32"),
        (None, {"x": np.ma.array(FEEDS["x"])}, ce.ArgumentTypeError, "mask"),
        (None, {"x": normal(4, 5, 6)}, ce.ArgumentError, r"\(4, 5, 6\); expected \(n, 4, h, 6\)"),
        (None, {"x": normal(1, 3, 5, 6)}, ce.ArgumentError, r"expected \(n, 4, h, 6\)"),
        (None, {"x": normal(1, 4, 2, 6)}, ce.ArgumentError, "too small for its filter"),
        (["z"], FEEDS, ce.ArgumentError, "no output 'z'. Did you mean 'y'"),
        ("y", FEEDS, ce.ArgumentTypeError, "expected a list of names"),
    ],
)
def test_a_wrong_feed_is_named(make, names, feeds, kind, message):
    with pytest.raises(kind, match=message):
        load(make()).run(names, feeds)
