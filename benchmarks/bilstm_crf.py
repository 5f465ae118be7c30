"""What changing one import does for a small BiLSTM-CRF's training step.

    python benchmarks/bilstm_crf.py

Needs a GPU and the `peers` extra. The exit status is 1 if the gain is under 5×.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torchcrf

import gpukit
import gpukit.torch

BATCH, LENGTH, WORDS, WIDTH, TAGS = 32, 64, 10_000, 128, 17


def training_step(crf_class: Any) -> Callable[[], Any]:
    torch.manual_seed(0)
    embed, project = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(2 * WIDTH, TAGS)
    lstm = torch.nn.LSTM(WIDTH, WIDTH, bidirectional=True, batch_first=True)
    crf = crf_class(TAGS, batch_first=True)
    model = torch.nn.ModuleList([embed, lstm, project, crf]).cuda()
    optimiser = torch.optim.Adam(model.parameters(), lr=0)  # so that every step has one loss
    words, tags = (torch.randint(n, (BATCH, LENGTH)).cuda() for n in (WORDS, TAGS))
    mask = (torch.arange(LENGTH) < torch.randint(8, LENGTH + 1, (BATCH, 1))).cuda()

    def step() -> Any:
        optimiser.zero_grad()
        loss = -crf(project(lstm(embed(words))[0]), tags, mask, reduction="mean")
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


if __name__ == "__main__":
    steps = {"pytorch-crf": training_step(torchcrf.CRF), "gpukit": training_step(gpukit.torch.CRF)}
    race = gpukit.race(steps, check=gpukit.matches(steps["pytorch-crf"]()), wall=True, cold=False)
    gain = race.speedup("gpukit", over="pytorch-crf")
    print(f"{race}\nOn {torch.cuda.get_device_name()}, the step is {gain} as fast.")
    sys.exit(0 if gain.value >= 5 else 1)
