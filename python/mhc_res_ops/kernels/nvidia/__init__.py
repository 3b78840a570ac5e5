"""What only NVIDIA needs: all PTX, thread layouts and Hopper's handover. ../target.py says what each function means.

Triton's interpreter runs this folder too. It cannot run PTX, so each use of that has a plain form beside it.
"""
