"""Other programs' formats: the bodies that servers take, vLLM's objects and generation_config.json.

The constructors of `SamplingParams` call these modules and pass their own class, so none of them imports it.
"""
