"""Downloads that failed are tried again however Dagster launches the work."""

from tests.dagster_use.test_ticks import Ticks
from tests.kit.dagster import History
from tests.kit.data import jpeg

STAGES = ["downloaded_images", "raw_manifest", "preprocessed_hdf5", "selection", "tars"]


def test_a_run_by_hand_and_a_tick_each_retry_only_what_failed(links, web, tmp_path):
    links.add_photos(0, 1, 2)
    links.add("flaky", web.serve("/flaky", {"status": 503}, {"status": 503}, jpeg(3)))
    home = History(links.options(tries=1), tmp_path / "home")
    ticks = Ticks(home, "sensor")
    with home.instance:
        assert (ticks.tick(), ticks.launch()) == ([(0, 1)], [True])
        (failure,) = home.metadata("dataset")["failures"].records
        assert failure.data["error"].startswith("download_server_error")
        web.taken()
        assert home.materialize(STAGES, ("00000", "00001")).success
        assert web.taken() == {"/flaky": 1}
        assert (ticks.tick(), ticks.launch()) == ([(1, 1)], [True])
        assert (web.taken(), links.images()["flaky"]) == ({"/flaky": 1}, jpeg(3))
        assert ticks.tick() == "All 2 shards are up to date."
        assert (home.metadata("dataset")["kept"], home.unsynced("dataset")) == (4, [])
