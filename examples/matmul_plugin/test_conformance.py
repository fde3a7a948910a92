from convengine_matmul import MatmulBackend

from convengine.testing import assert_conforms


def test_every_candidate_matches_float64():
    assert_conforms(MatmulBackend())
