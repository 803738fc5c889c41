import pytest

pytest.register_assert_rewrite("corpus.map_checks", "corpus.openscenario_checks")
