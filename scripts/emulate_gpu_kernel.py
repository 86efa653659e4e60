"""Compiles the Pallas kernel for H100, runs its PTX in an emulator, and compares it with the NumPy reference.

Pallas's interpreters skip Mosaic GPU's lowering, so they cannot see a fault in it. This can, with no GPU.
It needs the packages that compile_for_accelerators.py names for H100, and pytest:

    PYTHONPATH=. unshare -rn python scripts/emulate_gpu_kernel.py
"""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from compile_for_accelerators import mesh_of, output_to  # It sets the environment that JAX starts in.

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from ptx_emulator import Block, Kernel

from jaxsample._kernels import pallas
from jaxsample._kernels.interface import DrawInputs, DrawOutputs
from jaxsample._kernels.pallas.launch import launch_on_references
from tests.draw import kernel_reference, test_orders
from tests.draw.cut_cases import random_call
from tests.draw.test_pallas import Case
from tests.draw.test_repetition import repetition_cases

os.environ["MOSAIC_GPU_DUMP_HOST_LLVM"] = "1"


def compiled_text(function: Callable[[Any], Any], inputs: Any) -> str:
    """The kernel's PTX, and the LLVM IR of the host function that launches it."""
    mesh = mesh_of("h100", 1)
    sharding = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), inputs)
    with tempfile.NamedTemporaryFile() as file, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        with output_to(Path(file.name)):
            jax.jit(function).lower(shapes).compile()
        return Path(file.name).read_text()


def read_launch(text: str) -> tuple[list[int], int]:
    """Which of the call's arrays each parameter of the kernel is, and the bytes of shared memory."""
    arrays, body = re.search(r"define \w+ @draw\w*\(.*?ptr (%\d+)\) \{(.*?)^\}", text, re.S | re.M).groups()
    places = {arrays: "0", **dict(re.findall(rf"(%\d+) = getelementptr ptr, ptr {arrays}, i32 (\d+)", body))}
    loads = dict(re.findall(r"(%\d+) = load ptr, ptr (%\d+)", body))
    order = [int(places[loads[name]]) for name in re.findall(r"store ptr (%\d+),", body) if name in loads]
    return order, int(re.search(r"i32 128, i32 1, i32 1, i32 (\d+)", body)[1])


def emulated_launch(body: Any, inputs: Any, output_types: Any, scratch: Any) -> Any:
    text = compiled_text(lambda inputs: launch_on_references(body, inputs, output_types, scratch), inputs)
    kernel, (order, shared_bytes) = Kernel.parse(text), read_launch(text)
    outputs = jax.tree.map(lambda x: np.full(x.shape, 77, x.dtype), output_types)
    arrays = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in jax.tree.leaves((inputs, outputs))]
    for row in range(len(inputs[0])):
        Block(row, [arrays[index] for index in order], shared_bytes).run(kernel)
    return jax.tree.map(jnp.asarray, outputs)


def emulated_draw(inputs: DrawInputs) -> DrawOutputs:
    with mock.patch.object(pallas.launch, "launch_on_references", emulated_launch):
        return pallas.draw(jax.tree.map(jnp.asarray, inputs))


def check(name: str, case: Case, inputs: DrawInputs) -> None:
    case.compare(jax.device_get(inputs), emulated_draw(inputs))
    print(f"{name}: {case.count} rows of {case.size} ids match the reference.")


def check_orders(name: str, count: int, size: int, *, reports: bool) -> None:
    """Every form of cut, in a random order for each row."""
    inputs, settings = random_call(0, size, test_orders.EVERY_FORM, ((),) * count, reports=reports)
    inputs = inputs.replace(max_kept=4 if reports else None)
    outputs = {"emulated": kernel_reference.named(emulated_draw(inputs))}
    kernel_reference.assert_as_the_reference(inputs, settings, outputs, test_orders.TOLERANCES)
    print(f"{name}: {count} rows of {size} ids match the reference.")


def main() -> None:
    case = Case(72, 20011, jnp.bfloat16, padding=2)
    case.logits[3, -1] = np.nan
    check("Tokens", case, case.inputs())

    case = Case(9, 131072)
    check("Raw logprobs", case, case.inputs(ranking=case.query(20, 2, processed=False)))

    case = Case(27, 17001)
    asked = {
        "ranking": case.query(6, 3, processed=True),
        "with_stats": True,
        "max_kept": 5,
        "with_kept": True,
    }
    check("Processed logprobs and stats", case, case.inputs(forced=np.int32([-1, 17000] * 14)[:27], **asked))

    case = Case(18, 8192, np.float16, source="uniform")
    check("Inverse CDF", case, case.inputs())

    case = Case(36, 700, source="vllm_words", watermark=True)
    check("vLLM's noise and the watermark's", case, case.inputs())

    check_orders("Every filter in any order", 24, 700, reports=False)
    check_orders("The same with every report", 24, 700, reports=True)

    arguments, expected = repetition_cases(40)
    with mock.patch.object(pallas.launch, "launch_on_references", emulated_launch):
        np.testing.assert_array_equal(pallas.ends_in_copies(*arguments), expected)
    print(f"Repetition: {len(expected)} outputs match a plain search.")


if __name__ == "__main__":
    main()
