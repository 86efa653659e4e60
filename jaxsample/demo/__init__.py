"""A small Llama or Qwen to try the sampler with. Needs the `demo` extra."""

from jaxsample.demo.loading import load_model

__all__ = ["load_model"]
