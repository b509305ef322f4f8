import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.hardware import pretending

gc.set_threshold(50_000)  # tracing makes many objects, and few of them in cycles
# Test processes share one accelerator, so none may take most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A GPU would round products to 10 bits, here and in the processes that tests start.
jax.config.update("jax_default_matmul_precision", "highest")
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_num_cpu_devices", 4)
IS_OPTIMIZED = bool(os.environ.get("ABREAST_TEST_OPTIMIZED"))
if not IS_OPTIMIZED:  # the tests spend their time compiling
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # its older code generator nearly halves that time
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

settings.register_profile(
    "quick",
    max_examples=20 if IS_OPTIMIZED else 12,  # each one compiles
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _keep_old_objects_out_of_collections():
    """JAX's leak checker collects garbage after every trace, which would walk all its caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _plans_that_are_the_same_on_every_cpu(tmp_path_factory):
    os.environ["ABREAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    two_cores = {"cores": 2, "far_cache": 32 << 20}
    with pretending(**two_cores if jax.default_backend() == "cpu" else {}):
        yield
