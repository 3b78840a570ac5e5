"""The SVD on NVIDIA, and in the interpreter. ../target.py says what each function means."""
