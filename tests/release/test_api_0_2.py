"""As test_api.py, for the names and parameters that release 0.2.0 added."""

from pathlib import Path

import pytest

from tests.release import test_api

LINES = (Path(__file__).parent / "api_0_2.txt").read_text().splitlines()


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition("(")[0])
def test_a_released_name_takes_the_same_calls(line):
    test_api.test_a_released_name_takes_the_same_calls(line)
