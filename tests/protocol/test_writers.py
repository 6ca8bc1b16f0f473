from paft.protocol.rules import writers


def test_writers_have_hosts_of_their_own_and_are_spread_over_the_buildings():
    hosts = {life: (host,) for life, host in enumerate("aabcdef", 1)}
    homes = dict.fromkeys(hosts, 0) | {7: 1}
    assert writers.choose((), 2, hosts, homes) == (2, 7, 3, 4)
    assert writers.choose((), 2, {1: ("a",), 2: ("a",)}, homes) == ()
    assert writers.choose((), 1, {1: ("a", "b"), 2: ("a", "c"), 3: ("b", "a")}, homes) == (1, 3)


def test_the_oldest_writer_publishes_whoever_leads():
    hosts, homes = {5: ("a",), 3: ("c",), 2: ("b",)}, dict.fromkeys(range(6), 0)
    assert writers.choose((1, 2, 3), 5, hosts, homes) == (2, 3, 5)
    assert writers.choose((1, 2), 2, {2: ("b",)}, homes) == (2,)
