"""Stream mixing and its gradients in Triton. On Ascend, op_kernel/ serves the mixing if the extension is built."""

from .launches import gradients, mix

__all__ = ["gradients", "mix"]
