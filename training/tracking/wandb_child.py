"""The process that a WandbTracker starts. It passes records on to the public `wandb` package.

Standard input is a socket to the trainer. A message is a line of JSON, and an answer a line of text:

    [{"finish_timeout": 20}, {"project": "p", ...}, [tags]]   ready | failed REASON
    [{"kind": "values", "step": 3}, {"loss": 0.5}]            ok | refused REASON | failed REASON
    [{"kind": "image", "step": 3, "name": "x", "bytes": 9}, {}], and that many bytes of PNG
    [{"kind": "text", "step": 3, "name": "x", "text": "hello"}, {}]
    [{"kind": "config"}, {"lr": 0.1}]
    [{"kind": "finish", "exit_code": 0}, {}]                  finished | failed REASON

Each message after the first also has the "run" that it is for, and whether that was "resumed" from a save.
The process exits after "finished" or "failed". If the socket closes first, the trainer has died.
"""

from __future__ import annotations

import contextlib
import hashlib
import html
import io
import json
import os
import select
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Fields = dict[str, Any]

STEP = "global_step"
# The run's exit code if the trainer dies, whose real status is known only to its parent.
DIED = 1
# Seconds to sleep when no record is waiting.
PAUSE = 0.25
# W&B makes a file name of the name of an image or a text, and adds about 40 bytes.
LONGEST_MEDIA_NAME = 200


def free_name(name: str) -> str:
    """Moves a name out of the way of W&B's own, which start with an underscore, and of the x axis."""
    return f"logged/{name}" if name in ("", STEP) or name.startswith("_") else name


def media_name(name: str) -> str:
    encoded = free_name(name).replace("\0", "\\x00").encode()
    if len(encoded) > LONGEST_MEDIA_NAME:
        digest = hashlib.sha256(encoded).hexdigest()[:8]
        return f"{encoded[: LONGEST_MEDIA_NAME - 9].decode(errors='ignore')}-{digest}"
    return encoded.decode()


def plain_setting(value: Any) -> Any:
    """Keeps text as text: W&B would look up the artifact that a setting with this prefix names."""
    return f" {value}" if isinstance(value, str) and value.startswith("wandb-artifact://") else value


class Session:
    """The calls to W&B. A run opens only at its first step, since a save may be loaded until then."""

    def __init__(self, settings: Fields) -> None:
        try:
            import wandb
        except ImportError as error:
            raise RuntimeError(
                f"cannot import wandb ({error}); run: {sys.executable} -m pip install wandb pillow"
            ) from error
        self.wandb = wandb
        self.run: Any = None
        self.run_id = ""
        self.config: Fields = {}
        self.in_agent = bool(os.environ.get("WANDB_SWEEP_ID"))
        if self.in_agent:
            settings = {key: value for key, value in settings.items() if key not in ("project", "entity")}
        # What this process prints is not the trainer's output.
        self.settings = wandb.Settings(console="off", **settings)
        if wandb.setup(self.settings).settings.mode not in ("offline", "dryrun", "disabled"):
            self.log_in()

    def log_in(self) -> None:
        advice = "run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline"
        try:
            logged_in = self.wandb.login(verify=True)
        except Exception as error:
            raise RuntimeError(f"cannot log in to W&B ({error}); {advice}") from error
        if not logged_in:
            raise RuntimeError(f"cannot log in to W&B; {advice}")

    def open(self, fields: Fields) -> None:
        """Makes `self.run` the run that a message is for."""
        if self.run_id == fields["run"]:
            return
        if self.run is not None:
            self.run.finish()
        self.run = self.wandb.init(
            settings=self.settings,
            # The agent's variables name its run.
            id=None if self.in_agent else fields["run"],
            resume=os.environ.get("WANDB_RESUME") or ("allow" if fields["resumed"] else None),
        )
        self.run_id = fields["run"]
        # W&B's own step may never fall, as ours does at a resume, so it is left to count the records.
        self.run.define_metric(STEP)
        self.run.define_metric("*", step_metric=STEP)
        self.configure(self.config)

    def configure(self, settings: Fields) -> None:
        self.config.update(settings)
        if self.run is not None:
            # Under an agent, the trial's own settings are in the run already, and are locked.
            known = self.run.config
            new = {key: value for key, value in settings.items() if key not in known or known[key] != value}
            self.run.config.update(new, allow_val_change=True)

    def take(self, fields: Fields, entries: Fields, png: bytes) -> None:
        if fields["kind"] == "config":
            self.configure({free_name(name): plain_setting(value) for name, value in entries.items()})
        elif fields["kind"] == "values":
            # What is not finite comes as a string.
            self.log(fields, {free_name(name): float(value) for name, value in entries.items()})
        elif fields["kind"] == "text":
            page = io.StringIO(f'<meta charset="utf-8"><pre>{html.escape(fields["text"])}</pre>')
            self.log(fields, {media_name(fields["name"]): self.wandb.Html(page, inject=False)})
        else:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "image.png")
                path.write_bytes(png)
                self.log(fields, {media_name(fields["name"]): self.wandb.Image(str(path))})

    def log(self, fields: Fields, row: Fields) -> None:
        self.run.log({**row, STEP: fields["step"]})

    def finish(self, last: Fields | None, exit_code: int) -> None:
        """`last` is the latest message. A tracker that was only started leaves no run."""
        if last is not None and self.run is None and (self.config or self.in_agent):
            self.open(last)
        if self.run is not None:
            self.run.finish(exit_code=exit_code)
        self.wandb.teardown(exit_code)


class LossyOutput(io.FileIO):
    """Drops what cannot be written, as after a logout, where an error in W&B's printing would end the run."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


class Trainer:
    """The other end of the socket."""

    def __init__(self) -> None:
        # W&B's own processes would inherit standard input, and keep the socket open after this one has died.
        self.socket = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.input = os.fdopen(self.socket, "rb", closefd=False)
        self.out_of_time = False

    def next_line(self) -> bytes:
        """Lets records pile up a little, since waking for each would cost more than handling it."""
        os.set_blocking(self.socket, False)
        waiting = self.input.peek(1)
        os.set_blocking(self.socket, True)
        if not waiting:
            time.sleep(PAUSE)
        return self.input.readline()

    def messages(self) -> Iterator[tuple[Fields, Fields, bytes]]:
        """Ends where a dead trainer's messages do, which may be in the middle of one."""
        with contextlib.suppress(ConnectionError):
            while not self.out_of_time and (line := self.next_line()).endswith(b"\n"):
                fields, entries = json.loads(line)
                png = self.input.read(fields.get("bytes", 0))
                if len(png) == fields.get("bytes", 0):
                    yield fields, entries, png

    def answer(self, word: str, error: Exception | None = None) -> None:
        reason = "" if error is None else str(error) or type(error).__name__
        if key := os.environ.get("WANDB_API_KEY", "").strip():
            reason = reason.replace(key, "[the key]")
        line = " ".join([word, *reason.split()])[:1000] + "\n"
        with contextlib.suppress(ConnectionError):
            os.write(self.socket, line.encode(errors="backslashreplace"))

    def outlive_by(self, seconds: float) -> None:
        """Ends this process that long after the trainer's death, whatever W&B is waiting for."""
        hang_up = select.poll()
        hang_up.register(self.socket, select.POLLHUP)
        hang_up.poll()
        time.sleep(seconds / 2)
        self.out_of_time = True
        time.sleep(seconds / 2)
        os.killpg(0, signal.SIGKILL)


def serve(trainer: Trainer, session: Session) -> None:
    last = None
    for last, entries, png in trainer.messages():
        if last["kind"] == "finish":
            break
        if last["kind"] != "config":
            session.open(last)
        try:
            session.take(last, entries, png)
            trainer.answer("ok")
        except Exception as error:
            trainer.answer("refused", error)
    session.finish(last, DIED if last is None else last.get("exit_code", DIED))


def main() -> None:
    # A scheduler signals every process of a job, and W&B raises SIGINT for its stop button. It is the
    # trainer that decides when the run ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # So that this process and W&B's own never take a core from a training thread when they wake.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if sys.stderr is not None:
        output = LossyOutput(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(output, sys.stderr.encoding, "backslashreplace", write_through=True)
    trainer = Trainer()
    options, settings, tags = json.loads(trainer.input.readline())
    threading.Thread(target=trainer.outlive_by, args=(options["finish_timeout"],), daemon=True).start()
    try:
        session = Session({key: value for key, value in {**settings, "run_tags": tags}.items() if value})
        trainer.answer("ready")
        serve(trainer, session)
        trainer.answer("finished")
    except Exception as error:
        trainer.answer("failed", error)
        # The package's exit handlers would repeat the error as a traceback, or wait for a dead network.
        sys.stderr = io.StringIO()
        signal.alarm(2)


if __name__ == "__main__":
    main()
