"""Holds generated code, features and keys still, since users' records and models depend on them.

After a deliberate change, `python -m tests.digests` records them again.
"""

import pytest

from autosched.backends.registry import current_versions
from tests.digests.cases import MODELS
from tests.digests.fingerprints import code_digests, feature_sums, model_lines, recorded

TEMPLATES = list(current_versions())


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_version_has_one_set_of_knobs_one_default_and_one_code(template):
    assert code_digests(template) == recorded("code")[template]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_feature_column_keeps_its_place_and_its_meaning(template):
    sums, frozen = feature_sums(template), recorded("features")[template]
    assert list(sums) == list(frozen)
    assert sums == pytest.approx(frozen, abs=2e-3)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_keeps_the_keys_that_its_records_are_filed_under(model):
    assert model_lines(model) == recorded("lines")[model]
