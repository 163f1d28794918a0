"""The console on a real pseudo-terminal, judged by what the screen shows."""

import os
import re
import signal
import stat
from pathlib import Path

import pytest

from ec2gahp.sandbox import IMAGE
from tests.gahp import SECRET_KEY

pytestmark = pytest.mark.slow

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


@pytest.fixture
def console(terminal, account, box):
    def start(**env):
        screen = terminal("console", *account(box.url), **env)
        screen.is_editing("")
        return screen

    return start


def test_a_first_visit_to_the_sandbox_needs_little_more_than_tab(terminal, tmp_path):
    screen = terminal("console", "--sandbox", TMPDIR=str(tmp_path))
    screen.shows(f"Try `start {IMAGE}`")
    screen.is_editing("")
    screen.type("start \t")
    screen.shows("a key pair's name")
    screen.type("a\t")
    screen.is_editing(f"start {IMAGE}")
    screen.type(" ty\t")
    screen.is_editing(f"start {IMAGE} type=")
    screen.type("t3.micro\r")
    screen.shows("[1] start: i-")
    [instance] = re.findall(r"start: (i-\w+)", screen.text)
    screen.type("stop \t")
    screen.is_editing(f"stop {instance}")
    screen.type("\r")
    screen.shows("[2] stop: done")
    screen.type("status-all\r")
    screen.until(lambda: re.search(rf"INSTANCE +STATE.*\n{instance} +terminated", screen.text))
    screen.type(CTRL_D)
    assert screen.exit_status() == 0
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["console-history"]


def test_a_retry_is_watched_by_hand(terminal):
    screen = terminal("console", "--sandbox")
    screen.is_editing("")
    screen.type("fault thr\t")
    screen.is_editing("fault throttle")
    screen.type(" RunInst\t")
    screen.is_editing("fault throttle RunInstances")
    screen.type(f"\rstart {IMAGE}\r")
    screen.shows("[1] attempt 1 failed; again in")
    screen.type("heal \t")
    screen.is_editing("heal throttle")
    screen.type("\r")
    screen.shows("[1] start: i-")


def test_retries_and_results_leave_the_typed_line_whole(console, box):
    box.fail("500")
    screen = console()
    screen.type("server-type\r")
    screen.shows("waiting for [1] server-type")
    screen.type("status-a")
    screen.shows("[1] attempt 2 failed; again in")
    box.heal()
    screen.shows("[1] server-type: Amazon")
    screen.is_editing("status-a")
    screen.until(lambda: "waiting for" not in screen.text)
    assert screen.text.count("status-a") == 1
    screen.type("ll\r")
    screen.shows("[2] status-all: 0 rows")


def test_ctrl_c_clears_the_line_and_spares_the_requests(console, box):
    box.fail("hang", "DescribeInstances")
    screen = console()
    screen.type(f"status-all\rstart {IMAGE}")
    screen.is_editing(f"start {IMAGE}")
    screen.type(CTRL_C)
    screen.is_editing("")
    screen.type("server-type\r")
    screen.shows("[2] server-type: Amazon")
    screen.type(CTRL_D)
    assert screen.exit_status() == 0
    assert "Left without the result of [1] status-all" in screen.text
    assert box.instances() == []


def test_a_wide_table_folds_between_its_cells(console):
    screen = console(COLUMNS="80")
    screen.type(f"start {IMAGE}\r")
    screen.shows("[1] start: i-")
    screen.type("status-all\r")
    screen.until(lambda: re.search(r"TOKEN\n    DNS\ni-.*\n    ec2-\S+\.com\n", screen.text))


def test_a_paste_of_several_lines_runs_each(console):
    screen = console()
    screen.type("\x1b[200~server-type\nEC2_VM_STOP 9\nstart-spot \\\nami-1\x1b[201~\r")
    screen.shows("[1] server-type: Amazon")
    screen.shows("E EC2_VM_STOP: the line ends where it needs url")
    screen.shows("start-spot: it needs price")


def test_history_outlives_the_console_without_its_secrets(console, box, tmp_path):
    first = console()
    first.type(f"{SECRET_KEY}\rstart {IMAGE} data='hush hush'\r")
    first.shows("[1] start: i-")
    first.type(CTRL_D)
    assert first.exit_status() == 0
    file = tmp_path / "state/ec2gahp/console-history"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "hush" not in file.read_text()
    assert SECRET_KEY not in file.read_text()

    second = console()
    second.type(UP)
    second.is_editing(f"start image={IMAGE} data='<redacted>'")
    second.type("\r")
    second.shows("put the value in place of <redacted>")
    assert [instance.user_data for instance in box.instances()] == [b"hush hush"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_follows_no_color(console, no_color):
    screen = console(NO_COLOR=no_color)
    screen.type("server-type\rbogus\r")
    screen.shows("Amazon")
    screen.type("sta\t")
    screen.shows("Launch an instance.")
    cells = [cell for row in screen.screen.buffer.values() for cell in row.values()]
    assert any((cell.fg, cell.bg) != ("default", "default") for cell in cells) != bool(no_color)


def test_a_dumb_terminal_gets_no_colour_or_cursor_movement(console):
    screen = console(TERM="dumb")
    screen.type("server-type\r")
    screen.shows("[1] server-type: Amazon")
    assert not re.search(rb"\x1b\[[^?]", screen.received)  # prompt_toolkit still switches modes


def test_the_death_of_the_server_ends_the_console(console):
    screen = console()
    tasks = Path(f"/proc/{screen.child.pid}/task")
    [server] = [pid for file in tasks.glob("*/children") for pid in file.read_text().split()]
    os.kill(int(server), signal.SIGKILL)
    assert screen.exit_status() == 1
    assert "the server has exited" in screen.text


def test_a_signal_leaves_no_sandbox_files(terminal, tmp_path):
    screen = terminal("console", "--sandbox", TMPDIR=str(tmp_path))
    screen.is_editing("")
    assert list(tmp_path.glob("ec2gahp-*"))
    screen.child.kill(signal.SIGTERM)
    assert screen.exit_status() == 1
    assert not list(tmp_path.glob("ec2gahp-*"))


@pytest.mark.parametrize("logs_to_file", [False, True])
def test_the_plain_server_stays_raw_and_explains_an_e(terminal, tmp_path, logs_to_file):
    screen = terminal(*(["-f", tmp_path / "log"] if logs_to_file else []))
    screen.shows("$GahpVersion")
    screen.type("EC2_VM_STOP 1\r")
    screen.shows("the line ends where it needs url")
    screen.until(lambda: "E" in screen.text.splitlines())
    screen.type("QUIT\r")
    assert screen.exit_status() == 0
    assert screen.text.endswith("QUIT\nS")
    assert b"\x1b" not in screen.received
