"""Rules that the kernels' source keeps, checked without running it."""

import ast
from pathlib import Path

import pytest

import mhc_res_ops

KERNELS = Path(mhc_res_ops.__file__).with_name("kernels")
FILES = {path.relative_to(KERNELS): path.read_text() for path in sorted(KERNELS.rglob("*.py"))}
COMPREHENSIONS = ast.ListComp, ast.GeneratorExp


def jit_functions(source):
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    return [node for node in functions if any("triton.jit" in ast.unparse(each) for each in node.decorator_list)]


def leaked_names(function):
    """Python keeps a comprehension's variable to itself, and so does the interpreter. Triton's compiler does not."""

    def bound(node):
        return [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]

    loops = [loop for node in ast.walk(function) if isinstance(node, COMPREHENSIONS) for loop in node.generators]
    inner = [name for loop in loops for name in bound(loop.target)]
    outer = {name.id for name in bound(function) if name not in inner} | {each.arg for each in function.args.args}
    return outer & {name.id for name in inner}


def test_no_comprehension_overwrites_a_variable():
    functions = [(path, function) for path, source in FILES.items() for function in jit_functions(source)]
    assert {f"{path}: {each.name}": names for path, each in functions if (names := leaked_names(each))} == {}


def test_such_a_comprehension_is_found():
    (function,) = jit_functions("@triton.jit\ndef f(shape):\n size = 1\n return [size for size in shape], size")
    assert leaked_names(function) == {"size"}


def test_every_kernel_has_a_docstring():
    kernels = [each for source in FILES.values() for each in jit_functions(source) if each.name.endswith("_kernel")]
    assert [kernel.name for kernel in kernels if not ast.get_docstring(kernel)] == []


@pytest.mark.parametrize(
    ("word", "homes"),
    [
        ("ASCEND", {"target", "runtime"}),
        ("inline_asm", {"nvidia"}),
        ("extra.cuda", {"nvidia"}),
        ("extra.cann", {"ascend"}),
    ],
)
def test_what_one_chip_needs_stays_in_its_place(word, homes):
    users = [path for path, source in FILES.items() if word in source]
    assert users
    assert [str(path) for path in users if not homes & set(path.with_suffix("").parts)] == []
