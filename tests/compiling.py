"""How much effort XLA spends on the tests' programs. Compiling them is most of the tests' time.

By default it spends little, and makes slower machine code several times sooner. A test whose subject is
the compiled code, such as the bits of a result or a program's memory, has the marker `optimized`, and gets
the compiler that users get.
"""

import jax
from jax._src import compiler

# JAX keys its caches on this, so a program that was compiled in one way never serves for the other.
optimized = jax.make_user_context(False)

LITTLE_EFFORT = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):  # The older code generator takes half the time. Newer releases lack it.
    LITTLE_EFFORT["xla_cpu_use_fusion_emitters"] = False


def spend_little_effort():
    """Outside `optimized(True)`, that is. JAX's public ways to set options hold for the whole process."""
    usual = compiler.get_compile_options

    def options(*args, env_options_overrides=None, **kwargs):
        if not optimized.value:
            env_options_overrides = LITTLE_EFFORT | dict(env_options_overrides or {})
        return usual(*args, env_options_overrides=env_options_overrides, **kwargs)

    compiler.get_compile_options = options
