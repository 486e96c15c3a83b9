"""adelie's lasso on its own packed genotypes, by five-fold cross-validation. Writes its time, and then the effects."""

import time

import adelie
import numpy as np

data = np.load("in.npz")
handler = adelie.io.snp_unphased("calls.snpdat")
handler.write(np.asfortranarray(data["X"]))
X, family = adelie.matrix.snp_unphased(handler, n_threads=2), adelie.glm.gaussian(data["y"])

start = time.perf_counter()
folds = adelie.cv_grpnet(X, family, n_threads=2, seed=0, min_ratio=0.01, progress_bar=False)
best = folds.fit(X, family, n_threads=2, progress_bar=False)
np.save("out.npy", np.append(time.perf_counter() - start, best.betas[-1].toarray()))
