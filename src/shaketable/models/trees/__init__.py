"""Decision trees of scikit-learn, XGBoost, LightGBM and ONNX in one representation, with a smooth relaxation."""
