import time

from launcher.runtime.supervisor.sampler import start_thread


def test_the_thread_has_made_itself_known_before_the_script_can_stop_it():
    known = []

    def work(pause):
        time.sleep(0.05)
        known.append("reported")
        pause(0)

    start_thread(work)
    assert known == ["reported"]
