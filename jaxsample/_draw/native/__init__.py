"""The draw on CPU as one call of a C++ kernel, through the XLA FFI. Start reading at draw_row.h."""

import ctypes
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsample._draw.filters import Methods
from jaxsample._draw.seam import DrawInputs, DrawOutputs, Ranking, Stats

_LIBRARY = Path(__file__).with_name("_kernel.abi3.so")
_TARGET = "jaxsample_draw"


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, registered with XLA, or the reason why there is none."""
    if not _LIBRARY.exists():
        return "it was not built. Install a C++17 compiler (GCC or Clang), and then install jaxsample again."
    try:
        library = ctypes.CDLL(str(_LIBRARY))
    except OSError as error:
        return f"it cannot be loaded ({error}). Install jaxsample again on this machine."
    library.JaxsampleInstructionSet.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.JaxsampleDraw), platform="cpu")
    return library


def why_unavailable() -> str | None:
    """None if the kernel can be used. If not, the end of the sentence "The kernel is not in use, because"."""
    library = _load()
    return library if isinstance(library, str) else None


def _library() -> ctypes.CDLL:
    if isinstance(library := _load(), str):
        raise RuntimeError(f"The native kernel is not available, because {library}")
    return library


def instruction_sets() -> list[str]:
    """Those of "avx512", "avx2" and "baseline" that this processor has, best first."""
    names = map(_library().JaxsampleInstructionSet, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def instruction_set() -> str:
    """The one that the kernel uses on this processor."""
    return instruction_sets()[0]


def draw(inputs: DrawInputs, *, instruction_set: str = "") -> DrawOutputs:
    """The draw. Tests name an `instruction_set`; without one, the processor that runs the program chooses."""
    _library()
    shapes = _output_shapes(inputs)
    items = [*_input_items(inputs), *_output_items(inputs, shapes)]
    outputs = [item for item in items if isinstance(item, jax.ShapeDtypeStruct)]
    arrays = [item for item in items if not isinstance(item, int | None | jax.ShapeDtypeStruct)]
    layout = np.array([item if isinstance(item, int) else item is not None for item in items], np.int32)
    results = jax.ffi.ffi_call(_TARGET, outputs)(*arrays, layout=layout, instruction_set=instruction_set)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _output_shapes(inputs: DrawInputs) -> DrawOutputs:
    rows, width = inputs.logits.values.shape

    def shape(dtype: type, *columns: int) -> Any:
        return jax.ShapeDtypeStruct((rows, *columns), dtype)

    ints, floats = shape(np.int32), shape(np.float32)
    ranking = stats = None
    if inputs.ranking is not None:
        ids, logits = (shape(dtype, inputs.ranking.num_columns) for dtype in (np.int32, np.float32))
        ranking = Ranking(ids=ids, logits=logits, ranks=ids, top=floats, log_total=floats)
    if inputs.with_stats:
        kept_ids = None if inputs.max_kept is None else shape(np.int32, inputs.max_kept)
        stats = Stats(logprob=floats, entropy=floats, num_kept=ints, kept_ids=kept_ids)
    kept = shape(np.bool_, width) if inputs.with_kept else None
    temperature = floats if inputs.filters.is_dynamic else None
    surprise = None if inputs.wants_surprise is None else floats
    return DrawOutputs(ints, ints, ranking, stats, kept, temperature, surprise)


# These two list a call's arrays and static integers in the order that `ReadCall` in handler.cc reads.


def _input_items(inputs: DrawInputs) -> list[Any]:
    logits, filters, source = inputs.logits, inputs.filters, inputs.randomness
    items: list[Any] = [logits.values, int(inputs.vocab_size), logits.mask, len(logits.edits)]
    for edit in logits.edits:
        items += [edit.operation, edit.used, edit.amounts, len(edit.ids.segments)]
        items += itertools.chain(*edit.ids.segments)
        if (repeats := edit.repeats) is not None:
            items += [repeats.window, repeats.shortest]
            items += [repeats.breaker_mask, repeats.breaker_ids, repeats.breaker_remaining]
    items += [inputs.status, inputs.forced, inputs.wants_surprise]
    items += [filters.is_random, filters.temperature, filters.scale]
    items += [filters.max_depth, filters.top_k, filters.top_p]
    methods = filters.methods or Methods()
    items += [methods.top_n_sigma, methods.dynatemp_range, methods.dynatemp_exponent, methods.typical_p]
    items += [methods.epsilon_cutoff, methods.eta_cutoff, methods.xtc_threshold, methods.mirostat_mu]
    return [*items, source.key, source.vllm_words, source.watermark_words, source.uniform, source.is_marked]


def _output_items(inputs: DrawInputs, shapes: DrawOutputs) -> list[Any]:
    query, ranking, stats = inputs.ranking, shapes.ranking, shapes.stats
    items: list[Any] = [shapes.tokens, shapes.status, ranking is not None]
    if query is not None and ranking is not None:
        items += [bool(query.processed), bool(query.normalize), query.count, query.listed]
        items += [ranking.ids, ranking.logits, ranking.ranks, ranking.top, ranking.log_total]
    items += [stats is not None]
    if stats is not None:
        items += [stats.logprob, stats.entropy, stats.num_kept, stats.kept_ids]
    return [*items, shapes.kept, shapes.temperature, shapes.surprise]
