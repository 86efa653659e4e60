"""Draws docs/images/explain.png from a real model's logits. It needs the `demo` and `plot` extras.

python scripts/make_readme_figure.py
"""

from pathlib import Path

import jax
import numpy as np

import jaxsample as js
from jaxsample import plot
from jaxsample.demo import load_model

PROMPT = "Once upon a time there was a"

model = load_model()
ids = np.array([model.tokenizer.encode(PROMPT)])
positions = np.arange(ids.size)[None]
logits = jax.jit(lambda model: model(model.init_cache(1, ids.size), ids, positions)[0][0, -1])(model)

params = js.SamplingParams(temperature=0.8, top_k=5, seed=0)
draw = plot.explain(logits, params, tokenizer=model.tokenizer, top=7)
figure = draw.figure()
title = f'"{PROMPT} ...": how SmolLM2-135M-Instruct\'s next token becomes {draw.winner and draw.winner.label}'
figure.suptitle(title, x=0.01, ha="left", fontsize=11)
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "explain.png", dpi=130)
