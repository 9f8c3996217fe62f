"""Lanes whose copies run as late as they may. On a CPU that is when something waits for them."""

import torch

from kvops.paged.host import pages
from kvops.paged.host.lanes import Lane
from tests.helpers import GPU


class Queued:
    def __init__(self, work, after):
        self.work, self.after = work, after

    def query(self):
        return self.work is None

    def run(self):
        while self.after:
            self.after[-1].run()
            self.after.pop()
        if self.work is not None:
            self.work()
            self.work = None


class LateLane:
    def __init__(self, device):
        self.last = Queued(None, [])

    def queue(self, work, after):
        self.last = Queued(work, [self.last, *after])
        return self.last

    def hold_up_steps(self, event=None):
        (event or self.last).run()


class SlowLane(Lane):
    cycles = 5_000_000

    def queue(self, work, after):
        return super().queue(lambda: (torch.cuda._sleep(self.cycles), work()), after)


def install(monkeypatch):
    monkeypatch.setattr(pages, "Lane", SlowLane if GPU else LateLane)
