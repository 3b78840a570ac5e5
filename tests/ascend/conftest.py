"""The compile gate needs Triton's compiler; test_interpreter.py starts the interpreter in processes of its own."""

import os

os.environ["TRITON_INTERPRET"] = "0"
