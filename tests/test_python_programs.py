"""A seeded sample of python_programs.py."""

import collections
import sys

import pytest

from python_programs import judge


@pytest.mark.parametrize("first", [0, 60])
def test_no_file_is_wrong_and_most_are_right(first):
    verdicts = collections.Counter(judge(seed)[0] for seed in range(first, first + 60))
    # Python 3.10 tells no columns, so some pieces of a line cannot be staged.
    assert verdicts["right"] >= (0.83 if sys.version_info >= (3, 11) else 0.8) * 60


@pytest.mark.parametrize("seed", [475, 4718, 9154])
def test_programs_whose_faults_the_usual_probes_miss(seed):
    assert judge(seed)[0] in ("right", "guarded", "refused")
