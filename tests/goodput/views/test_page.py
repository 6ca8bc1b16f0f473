import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from paft import events
from paft.control.store import open_store
from paft.goodput.accounting import account
from paft.goodput.views.page import draw_page
from paft.goodput.views.timeline import Shade, Timeline, draw_timeline
from tests.goodput.logs import Log, with_a_kill

MARKUP = '</title></svg><script src="x.js">alert(1)</script> & "so on"'


class Page(HTMLParser):
    def __init__(self, run_dir):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.source = draw_page(account(run_dir), open_store(run_dir), run_dir.name)
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def shades(run_dir, replica, *seconds):
    report = account(run_dir)
    timeline = Timeline(report, events.read(run_dir))
    return [timeline.lanes[replica][timeline.column(report.started + at)] for at in seconds]


def test_the_page_has_the_figures_and_a_lane_for_each_replica_and_fetches_nothing(tmp_path):
    with_a_kill(tmp_path).finish()
    page = Page(tmp_path)
    for text in ("86.5%", "killed: SIGKILL", "replica 0", "replica 2", "running short-handed"):
        assert text in page.text
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import", page.source)


def test_a_workers_text_and_the_command_stay_text(tmp_path):
    run_dir = tmp_path / "<script>"
    Log(run_dir).launch(command=[MARKUP]).commit().lose(1, text=MARKUP + "\0").finish()
    page = Page(run_dir)
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 3  # the command, the mark's tip and the table
    report = account(run_dir)
    ElementTree.fromstring(draw_timeline(report, Timeline(report, events.read(run_dir))))


def test_only_the_killed_replicas_lane_shows_its_start_and_its_healing(tmp_path):
    with_a_kill(tmp_path).finish()
    moments = (1, 12, 14, 16.75, 20)
    assert shades(tmp_path, 0, *moments) == [Shade.STARTING] + [Shade.TRAINING] * 4
    assert shades(tmp_path, 1, *moments) == [
        Shade.STARTING,
        Shade.TRAINING,
        Shade.STARTING,
        Shade.HEALING,
        Shade.TRAINING,
    ]


def test_work_that_a_relaunch_undid_is_shaded_lost_and_the_gap_is_blank(tmp_path):
    Log(tmp_path).launch().commit(count=10).launch(after=5, step=6).commit(count=4).finish()
    expected = [Shade.TRAINING, Shade.LOST, Shade.BLANK, Shade.STARTING, Shade.TRAINING]
    assert shades(tmp_path, 0, 7.5, 8.5, 14, 18, 21) == expected


def test_a_fault_far_shorter_than_a_column_still_shows(tmp_path):
    log = Log(tmp_path).launch().commit(1000, count=50).lose(1).restart(1).heal(1, after=0.1)
    log.commit(1000, count=50).finish()
    assert shades(tmp_path, 1, 50_002) == [Shade.DOWN]


def test_the_page_of_512_replicas_and_thousands_of_faults_stays_small(tmp_path):
    log = Log(tmp_path, replicas=512).launch()
    for fault in range(8000):
        replica = fault * 37 % 512
        log.lose(replica).restart(replica).heal(replica).commit(retries=1)
    assert len(draw_page(account(tmp_path), open_store(tmp_path), tmp_path.name)) < 350_000


def test_an_empty_log_has_a_page(tmp_path):
    (tmp_path / events.LOG_NAME).touch()
    assert "0.0%" in Page(tmp_path).text
