"""How much code a reader has to follow for one healthy step."""

import sys

import steadytrain
from helpers import REPO, small

OURS = (str(REPO / "framework"), str(REPO / "recipes"))


def test_a_step_enters_few_files_and_the_loss_is_near_the_top(cli, tones):
    stacks, entered = [], []

    def note(frame, event, _):
        if event != "call" or not frame.f_code.co_filename.startswith(OURS):
            return
        if frame.f_code.co_name == "losses":
            stacks.append([f.f_code.co_name for f in frames_above(frame)])
            entered.append(set())
        if entered:
            entered[-1].add(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        steadytrain.train(*small("dit", tones), "trainer.max_steps=4")
    finally:
        sys.setprofile(None)
    third = [n for n, stack in enumerate(stacks) if "run_step" in stack][-2]
    assert stacks[third][-1] == "train" and len(stacks[third]) <= 10
    assert len(entered[third]) <= 37


def frames_above(frame):
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(OURS):
            yield frame
