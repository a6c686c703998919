"""The `ai.onnx.ml` domain, which scikit-learn, XGBoost and LightGBM models are exported to.

Where the standard leaves a meaning open, it is ONNX Runtime's, which the exporters test against.
"""
