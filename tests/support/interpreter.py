"""Fills gaps in Triton's interpreter. The largest: it holds bf16 as bits, and adds those."""

import dataclasses
import functools

import numpy as np
import torch


@functools.cache
def mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def is_brain(value):
        return value.dtype.scalar == tl.bfloat16

    def widen(value):
        if not is_brain(value):
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(numbers):
        rounded = torch.from_numpy(np.array(numbers, np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder = InterpreterBuilder
    binary_op, create_dot, cast_impl = builder.binary_op, builder.create_dot, builder.cast_impl

    def arithmetic(self, a, b, operation):
        result = binary_op(self, widen(a), widen(b), operation)
        if result.data.dtype == bool:  # it labels a comparison with its operands' type
            return TensorHandle(result.data, tl.int1)
        return narrow(result.data) if is_brain(a) else result

    def cast(self, value, target):
        if target.scalar == tl.bfloat16:
            return narrow(widen(value).data)
        return cast_impl(self, widen(value), target)

    builder.binary_op, builder.cast_impl = arithmetic, cast
    builder.create_dot = lambda self, a, b, *rest: create_dot(self, widen(a), widen(b), *rest)
    builder.get_bf16 = lambda self, number: narrow([number])

    # Triton 3.6 takes a loop's bound with `int(array)`, which NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
    tl.constexpr.__rmod__ = lambda self, number: number % self.value

    # It patches the language anew at each call of a helper, which takes a third of its time.
    interpreter._patch_lang = patch_once = functools.cache(interpreter._patch_lang)
    run_grid = interpreter.GridExecutor.__call__

    def launch(self, *arguments, **options):
        patch_once.cache_clear()  # the last launch took its patches off
        return run_grid(self, *arguments, **options)

    interpreter.GridExecutor.__call__ = launch
    _spare_needless_work(interpreter, tl)


def _spare_needless_work(interpreter, tl):
    # It works out whether each integer overflows, and outside of debugging drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It makes the same few types anew for each operation.
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype)
    tl.block_type.with_element_ty = _remembering(tl.block_type.with_element_ty)
    to_ir = tl.block_type.to_ir
    interpreted = _remembering(lambda type: to_ir(type, builder))
    tl.block_type.to_ir = lambda type, to: interpreted(type) if to is builder else to_ir(type, to)


def _remembering(function):
    """For a function of Triton's types. They go by name, since a block's type has no hash."""
    results = {}

    def remembered(*types):
        if (names := tuple([type.name for type in types])) not in results:
            results[names] = function(*types)
        return results[names]

    return remembered
