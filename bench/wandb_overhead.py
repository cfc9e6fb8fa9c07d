"""Time the steps of two_models with and without --wandb, offline. `python3` needs the wandb package.

Both runs are alive at once, and take turns of a quarter of a second, so that a disk or a machine whose speed
drifts slows both alike. Starting and finishing do not count. The runs write to TMPDIR.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

TURN = 0.25
WARM_UP = 50
ROUNDS = 10


class Trainer:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self.log = log

    def steps(self) -> int:
        return self.log.read_bytes().count(b"\n") if self.log.exists() else 0

    def take_turn(self) -> float:
        """Returns how long it lasted."""
        if self.process.poll() is not None:
            raise SystemExit(f"{self.process.args!r} exited with {self.process.returncode}")
        start = time.monotonic()
        self.process.send_signal(signal.SIGCONT)
        time.sleep(TURN)
        self.process.send_signal(signal.SIGSTOP)
        return time.monotonic() - start


@contextlib.contextmanager
def warmed_up(program: Path, *flags: str) -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": folder}
        command = [str(program), "--steps", "100000000", "--out", folder, *flags]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, env=os.environ | variables, stdout=quiet, stderr=quiet) as process:
            try:
                trainer = Trainer(process, Path(folder, "metrics.jsonl"))
                while trainer.steps() < WARM_UP:
                    trainer.take_turn()
                yield trainer
            finally:
                process.terminate()
                process.send_signal(signal.SIGCONT)


def seconds_per_step(trainers: list[Trainer], turns: int) -> list[float]:
    before = [trainer.steps() for trainer in trainers]
    times = [[trainer.take_turn() for trainer in trainers] for _ in range(turns)]
    return [
        sum(row[i] for row in times) / (trainer.steps() - before[i]) for i, trainer in enumerate(trainers)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="build/bin/two_models")
    parser.add_argument("--seconds", type=float, default=120)
    arguments = parser.parse_args()
    turns = max(1, round(arguments.seconds / ROUNDS / 2 / TURN))
    with warmed_up(arguments.program) as plain, warmed_up(arguments.program, "--wandb", "time") as logged:
        rounds = [seconds_per_step([plain, logged], turns) for _ in range(ROUNDS)]
    added = [slow / fast - 1 for fast, slow in rounds]
    print(f"a step takes {statistics.mean(fast for fast, _ in rounds) * 1e3:.1f} ms")
    error = statistics.stdev(added) / ROUNDS**0.5
    print(f"logging adds {statistics.mean(added):+.1%}, with a standard error of {error:.1%}")


if __name__ == "__main__":
    main()
