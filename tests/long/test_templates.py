"""Every chat template in llama.cpp's source package."""

import json

import pytest
import templates

pytestmark = pytest.mark.long


def test_each_template_conforms_or_is_refused_as_the_manual_says():
    assert templates.census(examples=40) == json.loads(templates.TABLE.read_text())
