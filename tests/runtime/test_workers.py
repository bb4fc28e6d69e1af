from ssp3d.runtime.workers import map_in_processes


def test_worker_crash_loses_only_its_item():
    crash = "__import__('os')._exit(1)"
    results = dict(map_in_processes(eval, ["1 + 1", crash, "2 + 2", "3 + 3"], workers=2))
    assert results == {"1 + 1": 2, crash: None, "2 + 2": 4, "3 + 3": 6}
