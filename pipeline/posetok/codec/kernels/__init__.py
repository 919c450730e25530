"""The compiled search behind `fit` and `compact`. Importing its modules imports numba."""
