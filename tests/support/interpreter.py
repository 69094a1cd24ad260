"""Fills the gaps in Triton's interpreter that keep the libraries' kernels from running on a CPU.

The kernels run unchanged. Only a GPU shows tensor-core rounding, races, and what its compiler refuses.
"""

import ast
import dataclasses
import functools
import types

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import autotuner, interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

LIBDEVICE = {
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "rint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "pow": np.power,
}


def _numbers(handle):
    """The interpreter holds bfloat16 as its bits."""
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _handle(values, dtype):
    values = np.asarray(values)
    if dtype != tl.bfloat16:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), dtype)


def _add_bfloat16():
    cast, binary, unary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.unary_op
    convert, dot, plain_sum = (
        InterpreterBuilder.create_fp_to_fp,
        InterpreterBuilder.create_dot,
        interpreter.ReduceOps.sum,
    )

    def casting(otherwise):
        def run(self, source, dtype, *rounding):
            if tl.bfloat16 in (source.dtype.scalar, dtype.scalar):
                return _handle(_numbers(source), dtype.scalar)
            return otherwise(self, source, dtype, *rounding)

        return run

    def binary_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, op)
        result = op(_numbers(left), _numbers(right))
        return _handle(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def unary_op(self, value, op):
        return (
            _handle(op(_numbers(value)), tl.bfloat16) if value.dtype.scalar == tl.bfloat16 else unary(self, value, op)
        )

    def create_dot(self, left, right, *rest):
        if left.dtype.scalar == tl.bfloat16:
            left, right = (_handle(_numbers(each), tl.float32) for each in (left, right))
        return dot(self, left, right, *rest)

    def total(self, block):
        if block.dtype != tl.bfloat16:
            return plain_sum(self, block)
        sums = _numbers(block.handle).sum(self.axis, keepdims=self.keep_dims)
        return self.to_tensor(_handle(sums, tl.bfloat16).data, tl.bfloat16)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp = casting(cast), casting(convert)
    InterpreterBuilder.binary_op, InterpreterBuilder.unary_op = binary_op, unary_op
    InterpreterBuilder.create_dot, interpreter.ReduceOps.sum = create_dot, total
    InterpreterBuilder.create_fma = lambda self, x, y, z: _handle(
        _numbers(x) * _numbers(y) + _numbers(z), z.dtype.scalar
    )
    InterpreterBuilder.get_bf16 = lambda self, value: _handle([value], tl.bfloat16)


def _add_bfloat16_atomically():
    plain = InterpreterBuilder.create_atomic_rmw

    def update(self, operation, pointers, values, mask, *ordering):
        if values.dtype.scalar != tl.bfloat16:
            return plain(self, operation, pointers, values, mask, *ordering)
        assert operation.name == "FADD"
        before, pending = self.create_masked_load(pointers, mask, None, None, None, False), mask.data.copy()
        # Each round takes one of the additions to each address, so that every addition is rounded.
        while (places := np.flatnonzero(pending)).size:
            now = np.zeros_like(pending)
            now.flat[places[np.unique(pointers.data.flat[places], return_index=True)[1]]] = True
            turn = TensorHandle(now, tl.int1)
            held = self.create_masked_load(pointers, turn, None, None, None, False)
            self.create_masked_store(pointers, self.create_fadd(held, values), turn, None, None)
            pending &= ~now
        return before

    InterpreterBuilder.create_atomic_rmw = update


def _compare_to_booleans():
    plain = InterpreterBuilder.binary_op

    def binary_op(self, left, right, op):
        result = plain(self, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = binary_op


def _add_libdevice():
    def elementwise(function):
        def run(first, *others):
            rest = (_numbers(other.handle) if isinstance(other, tl.tensor) else other for other in others)
            return tl.tensor(_handle(function(_numbers(first.handle), *rest), first.dtype), first.type)

        return run

    for module in (libdevice, cuda_libdevice):
        for name, function in LIBDEVICE.items():
            setattr(module, name, elementwise(function))


def _pass_floats_as_float32():
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda value: (
        tl.tensor(_handle([value], tl.float32), tl.float32) if type(value) is float else convert(value)
    )


def _count_loops_in_tensors():
    def visit_for(self, node):
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) in ("range", "tl.range"):
            convert = ast.Name("_implicit_cvt", ast.Load())
            node.iter = ast.Call(ast.Name("map", ast.Load()), [convert, node.iter], [])
        return node

    interpreter.ASTTransformer.visit_For = visit_for


def _skip_autotuning():
    create = autotuner.Autotuner.__init__

    def without_disk_cache(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.cache_results = False

    autotuner.Autotuner.__init__ = without_disk_cache
    autotuner.Autotuner._bench = lambda self, *args, **kwargs: [0.0]


def _patch_once_a_launch():
    """The interpreter patches the whole language again at each call of a device function, which is most of its time."""
    launch, patched = interpreter.GridExecutor.__call__, set()

    @functools.cache
    def languages(function):
        modules = (value for value in function.__globals__.values() if isinstance(value, types.ModuleType))
        return frozenset(module for module in modules if module in (tl, tl.core))

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        patched.add(languages(self.fn))
        with np.errstate(all="ignore"):
            return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if (wanted := languages(self.fn)) and wanted not in patched:
            interpreter._patch_lang(self.fn)
            patched.add(wanted)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call


@functools.cache
def complete():
    """Call it before a library is imported."""
    _add_bfloat16()
    _add_bfloat16_atomically()
    _compare_to_booleans()
    _add_libdevice()
    _pass_floats_as_float32()
    _count_loops_in_tensors()
    _skip_autotuning()
    _patch_once_a_launch()
    # Its checks report nothing outside debug mode, and cost several operations for each one on integers.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
