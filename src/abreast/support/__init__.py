"""Small helpers that know nothing of members."""

from abreast.support._byte_sizes import format_bytes, parse_bytes
from abreast.support._checks import check_integers_fit, checked_count
from abreast.support._extras import needs_extra
from abreast.support._garbage import collector_paused
from abreast.support._generators import watching_draws
from abreast.support._precision import wide_dtype, widened
from abreast.support._symbolic import covers, guessed, is_symbolic
from abreast.support._tables import distinct_labels, format_table, label, one_line
from abreast.support._warning import warn
