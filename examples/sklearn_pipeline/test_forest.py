"""A random forest on hand-made features of simulated vibration, against an attacker at the sensor who has the model."""

import numpy as np
from scipy import signal, stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import shaketable as st
from shaketable.data.bearing_sim import bearing_sim


def extract_features(windows):
    x = windows[:, 0]
    bands = signal.welch(x, nperseg=32)[1]
    return np.column_stack([x.std(1), stats.kurtosis(x, 1), np.abs(x).max(1) / x.std(1), np.log(bands)])


def test_forest_does_not_miss_damage():
    data = bearing_sim(window=1024)
    train, test, names = data.train[::8], data.test[::16], np.array(data.classes)
    forest = make_pipeline(FunctionTransformer(extract_features), RandomForestClassifier(30, random_state=0))
    forest.fit(train.x.numpy(), names[train.y])

    st.assert_robust(
        forest,
        test.x,
        names[test.y],
        st.SNR(45),
        at_least=0.7,
        goal="miss-damage",
        healthy=["healthy"],
        groups=test.groups,
    )
