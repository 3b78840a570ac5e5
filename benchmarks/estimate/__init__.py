"""Estimates the ops' times on an Ascend 910B from what triton-ascend's compiler makes of their kernels.

    ir.py         reads the compiler's final IR
    walk.py       follows its control flow and addresses, without data, and lists a core's instructions
    chip.py       what the chip's instructions cost, and which of those figures are guesses
    timeline.py   plays the instructions on a core's pipes, tied by the compiler's own flags
    launches.py   from one core to a launch, and from launches to a call
    cases.py      the calls of the public ops that are estimated
    published.py  kernels whose times on a card are published, to calibrate on
    vendor.py     triton-ascend's own cost model, to compare with

The compiler is run by the tests' modules, so `tests` must be on the path:

    PYTHONPATH=tests .venv-ascend/bin/python -m benchmarks.estimate
"""
