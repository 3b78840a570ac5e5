"""The public functions, one file per op, and what makes a PyTorch op of each.

An op's file has its public function, which checks the arguments (require.py), and a `Definition` (definition.py).
library.py registers that with PyTorch, with the help of derivatives.py, batching.py and dtensor.py.
"""
