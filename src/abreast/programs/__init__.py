"""Traced programs: tracing, editing, comparing and caching them."""

from abreast.programs._cache import cached, call_compiled, clear_caches
from abreast.programs._costs import Profile, profile, size_in_bytes
from abreast.programs._dependence import own_outputs
from abreast.programs._fingerprint import Fingerprint
from abreast.programs._gradients import FlatFunction, of_some, pull_back
from abreast.programs._jax_versions import HAS_PRODUCT_LIBRARY, THREAD_SETTINGS
from abreast.programs._jaxprs import contains, equations_under, inline_jits, shape_of, type_of
from abreast.programs._tracing import Staged, evaluate, stage, trace
