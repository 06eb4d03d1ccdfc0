"""Differentiable translations of scikit-learn estimators. The entry point is ``translator.translate_estimator``."""
