import pytest
from praxis import layers
from praxis.pax_fiddle import Config

from te_praxis.layers import templates


def test_a_config_that_contains_itself_is_refused():
    config = Config(layers.Repeat)
    config.sub_tpl = config
    with pytest.raises(ValueError, match=r"contains itself, at sub_tpl\.sub_tpl"):
        list(templates.walk(config))
