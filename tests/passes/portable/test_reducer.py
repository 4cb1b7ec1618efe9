"""The reducer's portable functions against the NumPy definitions, with nothing registered."""

import functools
import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, parser
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.protos import node_protos
from onnxdrop.passes.portable import make_portable, remove_portable
from onnxdrop.reference import reducer as reference
from onnxdrop.schema import STATISTICS_FIELDS, Reading

HEADER = '<ir_version: 10, opset_import: ["" : 18, "ai.onnxdrop.mc" : 1, "ai.onnxdrop" : 1, "local" : 1]>'
# Each is a reading, `squares` and `checked`.
SETTINGS = [(reading, 1, 1) for reading in Reading] + [(reading, 0, 0) for reading in Reading if reading >= 2]
RUNTIMES = ("onnxruntime", "onnx.reference")
# onnx.reference computes infinities and NaNs with NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def portable(text):
    model = parser.parse_model(HEADER + text)
    assert make_portable(model) == []
    onnx.checker.check_model(model, full_check=True)
    return model


def runner(model, runtime="onnxruntime"):
    if runtime == "onnx.reference":
        return ReferenceEvaluator(model)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def accumulate(reading, squares, checked):
    return f"ai.onnxdrop.mc.Accumulate <reading = {reading:d}, squares = {squares}, checked = {checked}>"


def statistics(reading, squares, _, suffix=""):
    names = ", ".join(name + suffix for name in STATISTICS_FIELDS)
    return f"{names} = ai.onnxdrop.mc.Statistics <reading = {reading:d}, squares = {squares}>"


def declared(suffix=""):
    return ", ".join(f"double[?, ?, ?] {name}{suffix}" for name in STATISTICS_FIELDS)


def one_call(setting, element=TensorProto.DOUBLE):
    return portable(f"""
        one (double[?, ?, ?, ?] wide, double[?, ?, ?] sums) => (double[?, ?, ?] new, {declared()}) {{
            x = Cast <to = {element}> (wide)
            new = {accumulate(*setting)} (x, sums)
            {statistics(*setting)} (new)
        }}""")


@functools.cache
def one_call_on(runtime, setting):
    return runner(one_call(setting), runtime)


def looped(settings):
    """Each input is [outer turns, inner turns, samples, groups, classes, places]."""

    def listed(pattern, separator=", "):
        return separator.join(pattern.format(n=n, add=accumulate(*each)) for n, each in enumerate(settings))

    numbered = list(enumerate(settings))
    return portable(f"""
        looped ({listed("double[?, ?, ?, ?, ?, ?] x{n}")}) => ({", ".join(declared(str(n)) for n, _ in numbered)})
        <double[0, 0, 0] none = {{}}, bool yes = {{1}}, int64 zero = {{0}}, int64 one = {{1}}> {{
            shape = Shape (x0)
            rounds = Gather (shape, zero)
            turns = Gather (shape, one)
            {listed("sums{n}")} = Loop (rounds, yes, {listed("none")}) <body = outer (
                int64 round, bool going, {listed("double[?, ?, ?] a{n}")}
            ) => (bool again, {listed("double[?, ?, ?] d{n}")}) {{
                again = Identity (going)
                {listed("part{n} = Gather (x{n}, round)", " ")}
                {listed("d{n}")} = Loop (turns, yes, {listed("a{n}")}) <body = inner (
                    int64 turn, bool on, {listed("double[?, ?, ?] b{n}")}
                ) => (bool more, {listed("double[?, ?, ?] c{n}")}) {{
                    more = Identity (on)
                    {listed("batch{n} = Gather (part{n}, turn) c{n} = {add} (batch{n}, b{n})", " ")}
                }}>
            }}>
            {" ".join(f"{statistics(*each, str(n))} (sums{n})" for n, each in numbered)}
        }}""")


def samples(reading, shape=(12, 2, 5, 3)):
    x = np.random.default_rng(0).normal(size=shape) * 3
    if reading == Reading.PROBABILITIES:
        return np.exp(x) / np.exp(x).sum(axis=2, keepdims=True)
    if reading == Reading.INDEPENDENT_PROBABILITIES:
        return 1 / (1 + np.exp(-x))
    return -np.abs(x) if reading == Reading.INDEPENDENT_LOG_PROBABILITIES else x


def extremes(reading):
    """A group for each odd value in each place: a sample's class, a class, a sample, or everywhere."""
    odd = (np.inf, -np.inf, np.nan, 0, 1, -0.04, 1.04, 1.06, -0.06, 800, -800, 1e38, -1e100, 1e-100)
    places = (np.s_[0, 1], np.s_[3, 0], np.s_[:, 2], np.s_[:, :2], np.s_[2], np.s_[:])
    x = samples(reading, (4, len(odd) * len(places) + 1, 5, 1))
    for group, (value, place) in enumerate(itertools.product(odd, places)):
        x[:, group][place] = value
    x[1, -1, :2, 0] = np.inf, -np.inf
    return x


def compare(fields, x, setting):
    wanted = reference.statistics(reference.accumulate(x, np.zeros((0, 0, 0)), *setting), *setting[:2])
    for name, got, expected in zip(STATISTICS_FIELDS, fields, wanted, strict=True):
        # Near 0, the square root magnifies a rounding error in a sum.
        tolerance = {"angular_spread": 1e-6, "probs_stderr": 1e-8}.get(name, 1e-12)
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=tolerance, err_msg=name, strict=True)


def check(run, x, setting, cuts=()):
    sums = np.zeros((0, 0, 0))
    for part in np.split(x, cuts):
        wanted = reference.accumulate(part, sums, *setting)
        sums, *fields = run.run(None, {"wide": part, "sums": sums})
        np.testing.assert_allclose(sums, wanted, rtol=1e-9, atol=1e-12, strict=True)
    compare(fields, x, setting)
    return dict(zip(STATISTICS_FIELDS, fields, strict=True))


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda each: f"{each[0].name}-{each[1]}")
@pytest.mark.parametrize("runtime", RUNTIMES)
class TestEachSetting:
    @pytest.mark.parametrize("cuts", [(), (1, 5), (0, 4, 4)])
    def test_samples_may_come_in_any_parts(self, runtime, setting, cuts):
        check(one_call_on(runtime, setting), samples(setting[0]), setting, cuts)

    def test_extremes(self, runtime, setting):
        check(one_call_on(runtime, setting), extremes(setting[0]), setting, (2,))

    @pytest.mark.parametrize("shape", [(3, 0, 4, 2), (3, 2, 4, 0), (3, 2, 0, 2), (3, 1, 1, 1), (1, 2, 4, 2)])
    def test_small_shapes(self, runtime, setting, shape):
        check(one_call_on(runtime, setting), samples(setting[0], shape), setting, (1,))

    def test_equal_samples_have_no_spread_at_all(self, runtime, setting):
        fields = check(one_call_on(runtime, setting), samples(setting[0])[:1].repeat(7, axis=0), setting, (3,))
        assert not fields["variance"].any()
        assert not fields["mutual_information"].any()

    @pytest.mark.parametrize("shape", [(1, 5, 3), (2, 1, 3), (2, 5, 1), (3, 5, 2), (0, 5, 3), (4, 6, 3)])
    def test_samples_of_another_shape_are_an_error(self, runtime, setting, shape):
        sums = reference.accumulate(samples(setting[0]), np.zeros((0, 0, 0)), *setting)
        with pytest.raises(Exception, match=r"(?i)reshape"):
            one_call_on(runtime, setting).run(None, {"wide": np.ones((2, *shape)), "sums": sums})


@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_narrow_samples_are_summed_in_float64(runtime, element):
    setting = (Reading.LOGITS, 1, 0)
    x = samples(Reading.LOGITS).astype(helper.tensor_dtype_to_np_dtype(element)).astype(np.float64)
    check(runner(one_call(setting, element), runtime), x, setting, (5,))


def test_a_masked_class_is_ruled_out():
    setting, x = (Reading.LOGITS, 1, 1), samples(Reading.LOGITS)
    x[:, :, 2] = -np.inf
    fields = check(one_call_on("onnxruntime", setting), x, setting)
    for name, value in {"mean": -np.inf, "std": 0, "probs": 0}.items():
        np.testing.assert_array_equal(fields[name][:, 2], value)


def test_a_small_angle_keeps_its_digits():
    setting = (Reading.DIRECTIONS, 1, 1)
    x = np.array([[1, 1e-4], [1, -1e-4]]).reshape(2, 1, 2, 1)
    assert check(one_call_on("onnxruntime", setting), x, setting)["angular_spread"] == pytest.approx(1e-4, rel=1e-5)


@pytest.mark.parametrize("settings", [SETTINGS[2:3], SETTINGS[:3], SETTINGS], ids=len)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_several_settings_share_nested_loops(runtime, settings):
    xs = [samples(each[0]) for each in settings]
    for x in xs:
        x[5, 0, 0, 0] = 1.5
    feeds = {f"x{n}": x.reshape(2, 3, 2, *x.shape[1:]) for n, x in enumerate(xs)}
    results, width = runner(looped(settings), runtime).run(None, feeds), len(STATISTICS_FIELDS)
    for n, (x, setting) in enumerate(zip(xs, settings, strict=True)):
        compare(results[n * width : (n + 1) * width], x, setting)


def test_a_file_holds_only_the_readings_that_it_uses():
    def operators(*readings):
        return {node.op_type for node in node_protos(looped([(each, 0, 0) for each in readings]))}

    assert operators(Reading.VALUES).isdisjoint({"If", "Exp", "Asin"})
    assert operators(Reading.VALUES, Reading.LOGITS) & {"Exp", "Asin"} == {"Exp"}


def test_onnxruntime_folds_the_choice_away(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "folded.onnx"), 4
    ort.InferenceSession(looped(SETTINGS[:3]).SerializeToString(), options, providers=["CPUExecutionProvider"])
    operators = [node.op_type for node in node_protos(onnx.load(options.optimized_model_filepath))]
    assert "If" not in operators
    assert operators.count("Asin") == 1


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_fixed_shapes_and_omitted_attributes(runtime):
    model = portable(f"""
        fixed (double[12, 2, 5, 3] x) => ({declared()}) <double[0, 0, 0] none = {{}}> {{
            sums = ai.onnxdrop.mc.Accumulate (x, none)
            {", ".join(STATISTICS_FIELDS)} = ai.onnxdrop.mc.Statistics (sums)
        }}""")
    x = samples(Reading.VALUES)
    compare(runner(model, runtime).run(None, {"x": x}), x, (Reading.VALUES, 0, 0))


def test_a_function_may_pass_its_own_attribute_on():
    model = portable("""
        outer (double[?, ?, ?, ?] x, double[?, ?, ?] sums) => (double[?, ?, ?] new) {
            new = local.Add <kind = 4> (x, sums)
        }
        <domain: "local", opset_import: ["ai.onnxdrop.mc" : 1]>
        Add <kind> (x, sums) => (new) { new = ai.onnxdrop.mc.Accumulate <reading: int = @kind> (x, sums) }""")
    x, none = samples(Reading.INDEPENDENT_LOGITS), np.zeros((0, 0, 0))
    (got,) = runner(model).run(None, {"x": x, "sums": none})
    np.testing.assert_allclose(got, reference.accumulate(x, none, Reading.INDEPENDENT_LOGITS), rtol=1e-9)


def test_an_unknown_reading_is_refused():
    with pytest.raises(ModelError, match="expects a 'reading' from 0 to 6, but has 7"):
        one_call((7, 0, 0))


def test_functions_go_with_their_nodes():
    model = one_call(SETTINGS[0])
    del model.graph.node[-1], model.graph.output[1:]
    remove_portable(model)
    assert [(each.domain, each.name) for each in model.functions] == [(schema.MC_DOMAIN, schema.ACCUMULATE)]


def test_strip_takes_the_dropout_and_leaves_the_reducer():
    setting = (Reading.LOGITS, 1, 0)
    model = portable(f"""
        sampled (float[?, ?, ?, ?] x, int64[?, 4] keys) => ({declared()})
        <double[0, 0, 0] none = {{}}, float ratio = {{0.5}}, bool active = {{1}}> {{
            y = ai.onnxdrop.Dropout <site = 0> (x, ratio, keys, active)
            sums = {accumulate(*setting)} (y, none)
            {statistics(*setting)} (sums)
        }}""")
    result = onnxdrop.strip(model, force=True)
    assert len(result.report.removed) == 1
    assert {each.domain for each in result.model.functions} == {schema.MC_DOMAIN}
    x = samples(Reading.LOGITS).astype(np.float32)
    compare(runner(result.model).run(None, {"x": x, "keys": np.zeros((1, 4), np.int64)}), x, setting)
