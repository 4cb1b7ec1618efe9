"""scikit-learn's preprocessing treats each row alone, so a pipeline gets the fastest plan."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import compose, impute, linear_model, neural_network, pipeline, preprocessing

import onnxdrop
from tests.mc.graphs import by_position, normal, row_by_row

X = normal(60, 4)
X[:, 3] = np.arange(60) % 3
STEPS = {
    "standard": preprocessing.StandardScaler(),
    "robust": preprocessing.RobustScaler(),
    "imputer": impute.SimpleImputer(),
    "normaliser": preprocessing.Normalizer(),
    "binariser": preprocessing.Binarizer(),
    "columns": compose.make_column_transformer(
        (preprocessing.StandardScaler(), [0, 1, 2]), (preprocessing.OneHotEncoder(), [3])
    ),
}


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("step", STEPS)
def test_a_net_behind_a_step_is_folded(step):
    net = neural_network.MLPRegressor(hidden_layer_sizes=(16,), max_iter=5, random_state=0)
    source = to_onnx(pipeline.make_pipeline(STEPS[step], net).fit(X, X[:, 0]), X[:1])
    sampler, feeds = by_position(source, 4, rate=0.1), {"X": X[:5]}
    ((name, estimate),) = sampler.run(feeds, keep_samples=True).items()
    assert (sampler.report.plan, sampler.report.rows) == ("folded", "independent"), sampler.report.reason
    np.testing.assert_allclose(estimate.samples, row_by_row(source, feeds, 4, rate=0.1)[name], atol=1e-5)


@pytest.mark.parametrize("estimator", [linear_model.LinearRegression(), linear_model.LogisticRegression()], ids=str)
def test_a_linear_model_behind_a_scaler_is_folded(estimator):
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(X, X[:, 3].astype(int))
    sampler = onnxdrop.MonteCarlo(to_onnx(fitted, X[:1]), rate=0.1)
    (whole,), (alone,) = (sampler.run({"X": rows}).values() for rows in (X[:5], X[3:4]))
    assert sampler.report.plan == "folded", sampler.report.reason
    np.testing.assert_allclose(whole.std[3], alone.std[0], atol=1e-5)
