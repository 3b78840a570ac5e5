"""The SVD on Ascend. ../target.py says what each function means."""
