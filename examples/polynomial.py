"""Polynomial boundaries: degree 6 overfits with next to no penalty, and a lower C cures it."""

import matplotlib.pyplot as plt
from example_data import microchips
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from klr_fast import KLR
from klr_fast.plot import plot_decision_regions

X, y = microchips()
folds = StratifiedKFold(shuffle=True, random_state=0)
figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
for ax, (degree, C) in zip(axes, [(2, 1e8), (6, 1e8), (6, 1)], strict=True):
    model = KLR("poly", degree=degree, gamma=1, C=C).fit(X, y)
    name, held_out = f"degree {degree}, C={C:g}", cross_val_score(model, X, y, cv=folds).mean()
    print(f"{name}: training accuracy {model.score(X, y):.3f}, held out {held_out:.3f}")
    plot_decision_regions(model, X, y, class_names=["rejected", "accepted"], ax=ax).set_title(name)
figure.savefig("polynomial.png", dpi=80)

explicit = make_pipeline(PolynomialFeatures(2), KLR("linear", C=1)).fit(X, y)
print("With explicit features:", confusion_matrix(y, explicit.predict(X)), sep="\n")
