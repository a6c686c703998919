"""Models as skl2onnx and onnxmltools write them give ONNX Runtime's answers."""

import numpy as np
import pytest

import onnxcc
from tests.models import assert_same, onnxruntime_outputs, random

skl2onnx = pytest.importorskip("skl2onnx", reason="skl2onnx is not installed")

from skl2onnx.common.data_types import StringTensorType  # noqa: E402
from sklearn import (  # noqa: E402
    compose,
    ensemble,
    gaussian_process,
    impute,
    linear_model,
    neighbors,
    preprocessing,
    svm,
)
from sklearn.feature_extraction import FeatureHasher, text  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X, UNSEEN = random(150, 5), random(61, 5)
REAL = X[:, 0] * 2 + X[:, 1] * X[:, 2]
TWO = np.where(REAL > 0, 7, 3)
FOUR = np.digitize(REAL, [-1.5, 0, 1.5])
WORDS = np.array(["ant", "bée", "cat", "dog"])[FOUR]


def with_gaps(x):
    return np.where(random(*x.shape, seed=1) > 1, np.nan, x)


def with_category(x):
    return np.column_stack([np.digitize(x[:, 0], np.linspace(-2, 2, 9)) * 3 % 10, x[:, 1:]]).astype(
        x.dtype
    )


def assert_agrees(proto, x):
    session = onnxcc.InferenceSession(proto.SerializeToString())
    for rows in (x, x[:1]):
        feeds = {proto.graph.input[0].name: rows}
        outputs = session.run(None, feeds)
        for got, expected in zip(outputs, onnxruntime_outputs(proto, feeds), strict=True):
            if isinstance(expected, list):
                assert got == [pytest.approx(row, abs=1e-5) for row in expected]
            else:
                assert_same(got, expected)


def exported(estimator, x, y, zipmap=False):
    last = estimator[-1] if hasattr(estimator, "steps") else estimator
    estimator.fit(x, y)
    options = {id(last): {"zipmap": zipmap}} if hasattr(last, "classes_") else None
    return skl2onnx.to_onnx(estimator, x[:1], options=options)


FOREST = {"n_estimators": 9, "random_state": 0}
ESTIMATORS = {
    "forest-binary": (ensemble.RandomForestClassifier(**FOREST), TWO),
    "forest-words": (ensemble.ExtraTreesClassifier(**FOREST), WORDS),
    "forest-two-targets": (ensemble.RandomForestRegressor(**FOREST), np.c_[REAL, FOUR]),
    "boosting-binary": (ensemble.GradientBoostingClassifier(**FOREST), TWO),
    "boosting-classes": (ensemble.GradientBoostingClassifier(**FOREST), FOUR),
    "logistic-binary": (linear_model.LogisticRegression(), TWO),
    "logistic-words": (linear_model.LogisticRegression(), WORDS),
    "ridge": (linear_model.Ridge(), np.c_[REAL, FOUR]),
    "svc-binary": (svm.SVC(kernel="sigmoid"), TWO),
    "svc-binary-probabilities": (svm.SVC(kernel="linear", probability=True, random_state=0), TWO),
    "svc-probabilities": (svm.SVC(probability=True, random_state=0), FOUR),
    "svc-pairs": (svm.SVC(kernel="poly", coef0=1, decision_function_shape="ovo"), FOUR),
    "svr": (svm.SVR(), REAL),
    "one-class": (svm.OneClassSVM(), None),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learn(name):
    estimator, y = ESTIMATORS[name]
    assert_agrees(exported(estimator, X, y), UNSEEN)


def test_a_pipeline_that_ends_in_a_map_of_probabilities():
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [1]),
        (preprocessing.Binarizer(threshold=0.25), [3]),
        (preprocessing.Normalizer(), [2, 3, 4]),
    )
    seen, unseen = with_category(X), with_category(UNSEEN)
    seen[::7, 1] = unseen[::5, 1] = np.nan
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    assert_agrees(exported(pipeline, seen, WORDS, zipmap=True), unseen)


@pytest.mark.parametrize("y", [REAL, TWO // 7, FOUR], ids=["real", "binary", "classes"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosting_with_missing_values_and_categories(library, y):
    module = pytest.importorskip(library, reason=f"{library} is not installed")
    tools = pytest.importorskip("onnxmltools", reason="onnxmltools is not installed")
    types = [("x", tools.convert.common.data_types.FloatTensorType([None, 5]))]
    kind, x = "Regressor" if y is REAL else "Classifier", with_gaps(with_category(X))
    if library == "xgboost":
        estimator = getattr(module, f"XGB{kind}")(n_estimators=7, n_jobs=1)
        proto = tools.convert_xgboost(estimator.fit(x, y), initial_types=types)
    else:
        small = {"min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1}
        estimator = getattr(module, f"LGBM{kind}")(n_estimators=7, n_jobs=1, verbose=-1, **small)
        estimator.fit(x, y, categorical_feature=[0])
        proto = tools.convert_lightgbm(estimator, initial_types=types, zipmap=False)
    assert_agrees(proto, with_gaps(with_category(UNSEEN)))


CORPUS = np.array(["The red fox, the red hen.", "Über 9 green hens", "a fox is not a hen", "blue"])
TEXTS = np.array(["red RED fox!", "", "unknown words", "green hens über the hen"], object)
VECTORIZERS = {
    "counts": text.CountVectorizer(),
    "word-pairs": text.TfidfVectorizer(ngram_range=(1, 2), stop_words=["is", "a"]),
    "characters": text.TfidfVectorizer(analyzer="char", ngram_range=(1, 3), lowercase=False),
}


@pytest.mark.parametrize("name", VECTORIZERS)
def test_text_pipelines(name):
    pipeline = make_pipeline(VECTORIZERS[name], linear_model.LogisticRegression())
    pipeline.fit(CORPUS, [0, 1, 0, 2])
    options = {id(pipeline[0]): {"locale": "C.UTF-8"}}
    types = [("x", StringTensorType([None, 1]))]
    assert_agrees(skl2onnx.to_onnx(pipeline, initial_types=types, options=options), TEXTS[:, None])


def test_hashed_features():
    hasher = FeatureHasher(16, input_type="string", dtype=np.float32).fit([list(CORPUS)])
    proto = skl2onnx.to_onnx(hasher, initial_types=[("x", StringTensorType([None, 2]))])
    assert_agrees(proto, TEXTS.reshape(2, 2))


@pytest.mark.parametrize(
    "estimator",
    [
        neighbors.KNeighborsRegressor(3, weights="distance"),
        gaussian_process.GaussianProcessRegressor(gaussian_process.kernels.RBF(), optimizer=None),
    ],
    ids=["neighbours", "gaussian-process"],
)
def test_estimators_built_on_distances(estimator):
    x = X.astype(float)
    proto = skl2onnx.to_onnx(estimator.fit(x, REAL), x[:1], options={"optim": "cdist"})
    assert "CDist" in {node.op_type for node in proto.graph.node}
    assert_agrees(proto, UNSEEN.astype(float))


def test_categories_and_labels_of_text_need_no_python():
    def words(x):
        return np.array(["rot", "grün", "", "blau"], object)[(abs(x[:, :2]) * 3).astype(int) % 4]

    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    pipeline = make_pipeline(encoder, linear_model.LogisticRegression()).fit(words(X), WORDS)
    proto = skl2onnx.to_onnx(pipeline, initial_types=[("x", StringTensorType([None, 2]))])
    unseen = np.vstack([words(UNSEEN), [["gelb", "rot"]]])
    labels, probabilities = onnxcc.compile(proto).run({"x": unseen}).values()
    assert labels.tolist() == pipeline.predict(unseen).tolist()
    np.testing.assert_allclose(probabilities, pipeline.predict_proba(unseen), atol=1e-6)
