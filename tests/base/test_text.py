from tac_opt.base.text import describe_places, ranges


def test_runs_are_joined_only_within_a_subgraph():
    assert describe_places([(0, 4), (0, 3), (0, 5), (2, 6), (2, 7), (2, 9)]) == "3-5, 2:6-7, 2:9"
    assert ranges([7, 1, 2, 3, 9], limit=2) == "1-3, 7, …"
