"""Traced programs: tracing, editing, comparing and caching them."""

from abreast.programs._cache import cached, call_compiled, clear_caches
from abreast.programs._costs import Profile, own_outputs, profile, shape_of, size_in_bytes
from abreast.programs._fingerprint import Fingerprint
from abreast.programs._jax_versions import HAS_PRODUCT_LIBRARY, THREAD_SETTINGS
from abreast.programs._jaxprs import inline_jits
from abreast.programs._tracing import Staged, evaluate, stage, trace
