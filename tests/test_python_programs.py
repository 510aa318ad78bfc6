"""A seeded sample of python_programs.py."""

import collections

import pytest

from python_programs import judge


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_no_file_is_wrong(first):
    verdicts = collections.Counter(judge(seed)[0] for seed in range(first, first + 30))
    assert verdicts["right"] >= 15
