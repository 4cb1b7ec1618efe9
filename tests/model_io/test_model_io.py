import hashlib
import itertools
import os
import pickle
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxdrop
from onnxdrop.errors import ModelError, OnnxdropError, OutputError
from onnxdrop.model_io import external, load, save, saving, store
from onnxdrop.runtime.unoptimised import unoptimised_session
from tests.passes.graphs import parse

WEIGHT = np.arange(8192, dtype=np.float32)


def weighty():
    """Large tensors in an initializer, in a subgraph and in a function's Constant; y = x + 3 * WEIGHT."""
    model = parse("""(float[8192] x) => (float[8192] y) <bool t = {1}, float[1] w = {0}> { a = Add(x, w) d = Dropout(a)
        b = If(t) <then_branch = p() => (float[8192] o) <float[1] v = {0}> { o = Add(d, v) },
        else_branch = q() => (float[8192] o) { o = Neg(d) }> y = f.F(b) }
        def F(i) => (o) { c = Constant<value = float[1] {0}>() o = Add(i, c) }""")
    for tensor in external.tensors(model):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(WEIGHT, tensor.name))
    return model


@pytest.fixture(params=["read", "mapped"])
def single(request, tmp_path, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(store, "_MAPPED_FROM_BYTES", 1)
    onnx.save(weighty(), tmp_path / "single.onnx")
    return tmp_path / "single.onnx"


@pytest.fixture
def split(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "other").mkdir()
    path = tmp_path / "source" / "m.onnx"
    onnx.save(weighty(), path, save_as_external_data=True, location="m.onnx.data", convert_attribute=True)
    return path


def assert_runs(model):
    (y,) = unoptimised_session(*load(model).for_runtime(), custom=False).run(None, {"x": WEIGHT})
    np.testing.assert_array_equal(y, 4 * WEIGHT)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_reference(path, **entries):
    model = onnx.load(path, load_external_data=False)
    external.point(model.graph.initializer[1], **entries)
    path.write_bytes(model.SerializeToString())


def test_large_tensors_stay_out_of_the_proto_and_come_back_whole(single):
    model = load(single)
    assert model.proto.ByteSize() < 1000
    np.testing.assert_array_equal(model.array(model.proto.graph.initializer[1]), WEIGHT)
    for each in (model, model.copy(), load(weighty()), pickle.loads(pickle.dumps(model))):
        assert each.to_proto() == weighty()
        assert b"".join(each.pieces()) == single.read_bytes()
        assert each.sha256() == hashlib.sha256(single.read_bytes()).hexdigest()
        assert_runs(each)


def test_a_proto_is_a_snapshot():
    proto = weighty()
    model = load(proto)
    proto.graph.initializer[1].raw_data = bytes(WEIGHT.nbytes)
    assert model.to_proto() == weighty()


def test_an_unedited_file_keeps_its_own_encoding(tmp_path):
    # Protobuf would write these fields in the other order.
    data = (
        onnx.ModelProto(doc_string="first").SerializeToString() + parse("(float x) => (float x) {}").SerializeToString()
    )
    (tmp_path / "in.onnx").write_bytes(data)
    onnxdrop.strip(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == data


def test_a_result_outlives_the_replacement_of_its_source(single):
    result = onnxdrop.strip(single)
    result.save(single)
    assert onnx.load(single) == result.model == onnxdrop.strip(weighty()).model
    assert_runs(result.loaded)
    result.model.doc_string = "edited"
    result.save(single)
    assert onnx.load(single).doc_string == "edited"


def test_a_mapped_file_that_is_overwritten_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_MAPPED_FROM_BYTES", 1)
    onnx.save(weighty(), tmp_path / "m.onnx")
    model = load(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(b"")
    with pytest.raises(ModelError, match="overwritten"):
        model.to_proto()


def test_external_weights_are_shared_beside_the_source_and_never_read(split, monkeypatch):
    monkeypatch.delattr(external.Span, "chunks")
    before = contents(split.parent)
    onnxdrop.strip(split).save(split.with_name("out.onnx"))
    assert contents(split.parent) == before | {split.with_name("out.onnx"): split.with_name("out.onnx").read_bytes()}
    onnxdrop.strip(split).save(split)
    assert_runs(split)
    assert_runs(split.with_name("out.onnx"))


def test_an_output_in_another_folder_stands_alone_and_does_not_grow(split, tmp_path):
    out, before = tmp_path / "other" / "m.onnx", contents(split.parent)
    onnxdrop.strip(split).save(out)
    first = contents(out.parent)
    onnxdrop.strip(split).save(out)
    onnxdrop.strip(out).save(out)
    assert (contents(out.parent), contents(split.parent)) == (first, before)
    assert sorted(path.name for path in first) == ["m.onnx", "m.onnx.data"]
    split.with_suffix(".onnx.data").unlink()
    assert_runs(out)
    onnx.checker.check_model(out)


def test_a_model_that_outgrows_protobuf_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_PROTO_BYTES", 80000)
    save(load(weighty()), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size == WEIGHT.nbytes
    assert_runs(tmp_path / "m.onnx")


def test_the_sources_weights_are_never_replaced(split, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="part of the source"):
        onnxdrop.strip(split).save(split.with_suffix(".onnx.data"))
    (tmp_path / "other" / "o.onnx.data").symlink_to(split.with_suffix(".onnx.data"))
    onnxdrop.strip(split).save(tmp_path / "other" / "o.onnx")
    assert_runs(tmp_path / "other" / "o.onnx")
    assert contents(split.parent) == before


def test_a_full_disk_leaves_every_file_as_it_was(single, split, tmp_path):
    resource = pytest.importorskip("resource")
    onnxdrop.enable(split).save(tmp_path / "other" / "m.onnx")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for source, target in ((single, single), (split, tmp_path / "other" / "m.onnx")):
        result = onnxdrop.strip(source)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50000, limits[1]))
        try:
            with pytest.raises(OutputError, match="free space"):
                result.save(target)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_the_hash_covers_external_weights_and_ignores_passes(split):
    first = load(split).sha256()
    assert onnxdrop.strip(split).loaded.sha256() == first
    with split.with_suffix(".onnx.data").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    assert load(split).sha256() != first


@pytest.mark.parametrize("name", ["m.stripped.onnx", "m.onnx"])
def test_a_download_caches_links_are_followed_and_its_files_never_change(split, tmp_path, name):
    snapshot = tmp_path / "other"
    for each in ("m.onnx", "m.onnx.data"):
        (snapshot / each).symlink_to((split.parent / each).rename(split.parent / f"blob{len(each)}"))
    blobs = contents(split.parent)
    assert_runs(snapshot / "m.onnx")
    onnxdrop.strip(snapshot / "m.onnx").save(snapshot / name)
    first = contents(snapshot)
    onnxdrop.strip(snapshot / "m.onnx").save(snapshot / name)
    assert (contents(split.parent), contents(snapshot)) == (blobs, first)
    assert_runs(snapshot / name)
    onnx.checker.check_model(snapshot / name)


def test_a_link_is_written_through_unless_it_leads_to_the_source(single, tmp_path):
    before, link = single.read_bytes(), tmp_path / "link.onnx"
    link.symlink_to(tmp_path / "target.onnx")
    onnxdrop.strip(single).save(link)
    assert link.is_symlink()
    link.unlink()
    link.symlink_to(single)
    onnxdrop.strip(link).save(link)
    assert (single.read_bytes(), link.read_bytes()) == (before, (tmp_path / "target.onnx").read_bytes())


def test_an_output_that_is_a_link_finds_its_weights(split, tmp_path):
    link = split.with_name("link.onnx")
    link.symlink_to(tmp_path / "other" / "o.onnx")
    onnxdrop.strip(split).save(link)
    assert_runs(link.resolve())


@pytest.mark.parametrize("length", [{}, {"length": 0}])
def test_a_tensor_that_gives_no_length_ends_where_its_shape_says(split, tmp_path, length):
    edit_reference(split, location="m.onnx.data", offset=0, **length)
    model = load(split)
    np.testing.assert_array_equal(model.array(model.proto.graph.initializer[1]), WEIGHT)
    save(model, tmp_path / "other" / "m.onnx")
    assert_runs(tmp_path / "other" / "m.onnx")


def test_every_kind_of_tensor_takes_its_external_data_along(tmp_path):
    def tensor():
        return numpy_helper.from_array(np.array([next(numbers), 98]))

    def sparse():
        return onnx.helper.make_sparse_tensor(tensor(), tensor(), [99])

    def attributes():
        inner = [onnx.GraphProto(initializer=[tensor()]) for _ in range(2)]
        values = (tensor(), [tensor()], sparse(), [sparse()], inner[0], inner[1:])
        return [onnx.helper.make_attribute(f"a{index}", value) for index, value in enumerate(values)]

    def graph():
        nodes = [onnx.NodeProto(attribute=attributes())]
        return onnx.GraphProto(node=nodes, initializer=[tensor()], sparse_initializer=[sparse()])

    numbers = itertools.count()
    model = onnx.helper.make_model(graph())
    model.training_info.add(initialization=graph(), algorithm=graph())
    model.functions.add(attribute_proto=attributes(), node=graph().node)
    (tmp_path / "source" / "sub").mkdir(parents=True)
    for index, each in enumerate(external.tensors(model)):
        (tmp_path / "source" / "sub" / str(index)).write_bytes(each.raw_data)
        each.ClearField("raw_data")
        external.point(each, location=f"sub/{index}")
    (tmp_path / "source" / "m.onnx").write_bytes(model.SerializeToString())
    save(load(tmp_path / "source" / "m.onnx"), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes().count(b"m.onnx.data") == 3 * 11 + 2 * 8
    source, moved = load(tmp_path / "source" / "m.onnx"), load(tmp_path / "m.onnx")
    np.testing.assert_array_equal(*(list(map(each.array, external.tensors(each.proto))) for each in (source, moved)))


def test_a_name_that_is_too_long_is_an_error(split, tmp_path):
    for name in ("m" * 300, "m" * 252):
        with pytest.raises(OutputError, match="too long"):
            save(load(split), tmp_path / "other" / name)
    assert not contents(tmp_path / "other")


def test_a_proto_without_its_weights_is_saved_only_where_they_are(split, tmp_path):
    result = onnxdrop.strip(onnx.load(split, load_external_data=False))
    with pytest.raises(ModelError, match="is missing"):
        result.save(tmp_path / "other" / "m.onnx")
    result.save(split.with_name("out.onnx"))
    assert_runs(split.with_name("out.onnx"))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "is missing"),
        ({"location": "."}, "is missing"),
        ({"location": "#onnxdrop/0"}, "is missing"),
        ({"location": "x" * 5000}, "is missing"),
        ({"location": "../other/w.bin"}, "outside the model's folder"),
        ({"location": "{root}/other/w.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": ""}, "not a file name"),
        ({"location": "m.onnx.data", "offset": "-4"}, "not a count"),
        ({"location": "m.onnx.data", "length": "many"}, "not a count"),
        ({"location": "m.onnx.data", "length": 10**9}, "truncated"),
        ({"location": "m.onnx.data", "offset": 90000}, "truncated"),
    ],
)
def test_bad_references(split, tmp_path, entries, message):
    (tmp_path / "other" / "w.bin").write_bytes(WEIGHT.tobytes())
    split.with_name("link.bin").symlink_to(tmp_path / "other" / "w.bin")
    edit_reference(split, **{**entries, "location": entries["location"].format(root=tmp_path)})
    with pytest.raises(ModelError, match=message):
        load(split)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"1,2,3\n4,5,6\n", "not an ONNX model"),
        (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "PyTorch"),
        (pickle.dumps([1]), "not an ONNX model"),
        (numpy_helper.from_array(WEIGHT, "w").SerializeToString(), "not an ONNX model"),
    ],
    ids=range(6),
)
def test_files_that_are_not_models(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "m.onnx")


def test_things_that_are_not_files(tmp_path):
    for source, message in (
        (tmp_path / "none.onnx", "does not exist"),
        (tmp_path, "holds no ONNX file"),
        (b"bytes", "of type bytes"),
        (onnx.ModelProto(), "no graph"),
    ):
        with pytest.raises(ModelError, match=message):
            load(source)


def test_every_truncation_is_refused(tmp_path):
    data = parse("(float[4] x) => (float[4] y) { d = Dropout(x) y = Neg(d) }").SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            load(tmp_path / "m.onnx")


def test_damaged_bytes_give_a_result_or_one_of_our_errors(tmp_path):
    model = parse("""(float[n, 2] x) => (float[n, 2] y, bool[n, 2] m) <float r = {0.5}, bool t = {1}> { s = Not(t)
        a, m = Dropout(x, r, s) u = RandomUniformLike(a) l = Less(u, r) c = Cast<to = 1>(l) k = Div(c, r) b = Mul(a, k)
        y = f.F(b, t) } def F(v, t) => (w) { p = Constant<value_float = 0.1>() w = Dropout(v, p, t) }""")
    generator, refused = random.Random(0), 0
    originals = [model.SerializeToString(), onnxdrop.enable(model, inputs=["ratio"]).model.SerializeToString()]
    for _ in range(400):
        data = bytearray(generator.choice(originals))
        data[generator.randrange(len(data))] = generator.randrange(256)
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            onnxdrop.strip(tmp_path / "m.onnx", force=True).loaded.pieces()
            onnxdrop.enable(tmp_path / "m.onnx").loaded.pieces()
        except OnnxdropError:
            refused += 1
    assert 50 < refused < 400


def test_weights_that_a_pass_makes_are_saved_pickled_and_freed_with_their_model():
    source, values = (
        load(Path(__file__).parents[2] / "models" / "digits.onnx"),
        np.arange(1 << 14, dtype=np.float32).reshape(128, 128).T,
    )
    before, changed = len(source.store), replace(source.copy(), store=source.store.branch())
    changed.proto.graph.initializer.append(changed.store.tensor_of(values, "made"))
    assert len(source.store) == before == len(changed.store) - 1
    for proto in (pickle.loads(pickle.dumps(changed)).to_proto(), onnx.load_from_string(changed.for_runtime()[0])):
        np.testing.assert_array_equal(numpy_helper.to_array(proto.graph.initializer[-1]), values)
    aside = {}
    assert len(changed.for_runtime(aside)[0]) < len(changed.for_runtime()[0]) - values.nbytes + 100
    np.testing.assert_array_equal(aside["made"], values)
