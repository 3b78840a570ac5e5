"""The public functions: argument checks, torch.library registration and autograd, one file per op."""
