"""Traced programs: tracing, editing, comparing and caching them."""

from abreast.programs._costs import Profile, own_outputs, profile, shape_of, size_in_bytes
from abreast.programs._fingerprint import Fingerprint
from abreast.programs._jaxprs import evaluate, inline_jits, trace
from abreast.programs._tracing import Staged, call_compiled, stage
