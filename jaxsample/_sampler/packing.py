"""From admitted requests to a batch of NumPy arrays."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxsample._core.keys import seed_words
from jaxsample._kernels.watermark_noise import secret_words
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import field_names, unchecked_clone
from jaxsample._params.watermark import without_key
from jaxsample._sampler.batch import Batch, Column, Seeds, new_batch
from jaxsample._stages.arrays import blank
from jaxsample._stages.registry import BATCH_FILTERS, STAGES, Packed, packed_stages
from jaxsample._stages.watermark import Watermark

_PADDING = SamplingParams(temperature=0)


def family_of(params: SamplingParams) -> Hashable:
    """What a request's `children()` have in common. It is quick, as it compares their fields by identity."""
    fields = field_names(params)
    return tuple(
        (name, id(x)) for name, x in vars(params).items() if name in fields and name != "sample_index"
    )


def fitted_shapes(rows: Sequence[Packed]) -> Packed:
    """The smallest shapes that hold these rows."""
    users = {field: [row[field] for row in rows if field in row] for field in STAGES}
    return {field: STAGES[field].fit(packed) for field, packed in users.items() if packed}


def padded(row: Packed, shapes: Packed) -> Packed:
    """A row's stages in some shapes, or their refusal."""
    for field in row:
        if field not in shapes:
            raise STAGES[field].outside_the_pin()
    return {field: packed.pad(shapes[field]) for field, packed in row.items()}


def pack(
    requests: Sequence[Request | None], config: SamplerConfig, pinned: Packed | None, with_secret: bool = True
) -> Batch:
    """A batch in the `pinned` shapes, or in the smallest that hold these requests."""
    families: dict[Hashable, tuple[Packed, list[int]]] = {}
    for index, request in enumerate(requests):
        if request is not None:
            if (family := family_of(request.params)) not in families:
                families[family] = packed_stages(request), []
            families[family][1].append(index)
    shapes = fitted_shapes([row for row, _ in families.values()]) if pinned is None else pinned
    columns = {field: _blank_column(like, len(requests)) for field, like in shapes.items()}
    for row, indices in families.values():
        for field, packed in padded(row, shapes).items():
            columns[field].used[indices] = True
            for table, leaf in zip(
                jax.tree.leaves(columns[field].data), jax.tree.leaves(packed), strict=True
            ):
                table[indices] = leaf
    for field, (used, data) in columns.items():
        if data.runs_on_host:  # Built again, it takes leases on what was written.
            columns[field] = Column(used, dataclasses.replace(data))

    params = [request.params if request else _PADDING for request in requests]
    settings: dict[str, Any] = {"temperature": np.array([p.temperature for p in params], np.float32)}
    for name in (stage.field for stage in BATCH_FILTERS):
        values, off = [_setting(p, name, config) for p in params], getattr(_PADDING, name)
        dtype = np.float32 if isinstance(off, float) else np.int32
        settings[name] = np.array(values, dtype) if pinned is not None or set(values) - {off} else None
    seeds = secret = None
    if pinned is not None or settings["temperature"].any() or any(own.takes_key for own in shapes.values()):
        seeds = Seeds(
            seed_words(np.array([p.seed or 0 for p in params], np.int64)),
            np.array([p.seed is not None for p in params], bool),
            np.array([p.sample_index for p in params], np.uint32),
        )
    if with_secret and config.watermark is not None and Watermark.field in shapes:
        secret = np.tile(secret_words(config.watermark), (len(requests), 1, 1))
    active = np.array([request is not None for request in requests], bool)
    return new_batch(_static(config), active, settings, seeds, columns, secret)


def _setting(params: SamplingParams, name: str, config: SamplerConfig) -> float:
    value = getattr(params, name)
    return 0 if name == "top_k" and not 0 < value < config.vocab_size else value


def _blank_column(like: Any, num_rows: int) -> Column:
    return Column(np.zeros(num_rows, bool), jax.tree.map(lambda leaf: blank(leaf, num_rows), like))


def _static(config: SamplerConfig) -> SamplerConfig:
    """The config without its secret, and without processors, whose kinds the batch holds itself."""
    if config.processors:
        config = unchecked_clone(config, processors=())
    if config.watermark is not None:
        config = unchecked_clone(config, watermark=without_key(config.watermark))
    return config
