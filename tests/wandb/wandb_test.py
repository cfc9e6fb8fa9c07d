"""Runs the programs with the real wandb package: offline, or against a mock on loopback. run.sh starts it."""

import gzip
import json
import math
import os
import signal
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

from mock_service import KEY, MockService
from PIL import Image
from stored_run import StoredRun
from wandb.wandb_agent import Agent

BIN = Path(os.environ["LOCKSTEP_BIN"])
FASHION = Path("/usr/share/datasets/fashion-mnist")
TWO_RANKS = [BIN / "lockstep-run", "-n", "2", "--"]
TWO_MODELS = [BIN / "two_models", "--data", "data", "--out", "out", "--resume"]
SWEEP = [BIN / "sweep", "--data", "one.tsv", "--out", "out", "--eval-every", "1"]
WANDB = ["--wandb", "trial"]
FOR_EVER = "1000000"
PATIENCE = 120


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def local_log(folder="out"):
    """The complete lines of metrics.jsonl."""
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def local_values(folder="out"):
    return [{**line["values"], "global_step": line["step"]} for line in local_log(folder) if "values" in line]


def numbers_of(rows):
    """Without W&B's own columns, and without the rows of images."""
    own = [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]
    return [row for row in own if not any(isinstance(value, dict) for value in row.values())]


def stored_runs():
    paths = Path("wandb").glob("*run-*/*.wandb")
    return [StoredRun(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]


def resident_mebibytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def write_fashion():
    """The first 120 images and labels of each part."""
    Path("data").mkdir()
    for part in ("train", "t10k"):
        for name, header, size in (
            (f"{part}-images-idx3-ubyte", 16, 784),
            (f"{part}-labels-idx1-ubyte", 8, 1),
        ):
            with gzip.open(FASHION / f"{name}.gz") as file:
                start = file.read(header + 120 * size)
            Path("data", name).write_bytes(start[:4] + struct.pack(">I", 120) + start[8:])


class WandbTest(unittest.TestCase):
    def setUp(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(folder)
        self.service = MockService()
        self.addCleanup(self.service.server_close)
        self.addCleanup(self.service.shutdown)
        # None of the user's settings, logins or proxies, and no address but the mock's.
        variables = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "HOME": folder,
            "TMPDIR": folder,
            "CUDA_VISIBLE_DEVICES": "-1",
            "OMP_NUM_THREADS": "1",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": self.service.url,
            # W&B need not look at the machine, or at the cloud that it may be in.
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
        }
        self.enterContext(mock.patch.dict(os.environ, variables, clear=True))
        self.mark = f"HOME={folder}".encode()
        self.addCleanup(self.expect_no_process_left)
        write_fashion()
        Path("one.tsv").write_text("Thank you\tDanke\n")

    def processes(self):
        """The command lines of all that this test started, by process id."""
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            try:
                if self.mark in (path / "environ").read_bytes().split(b"\0"):
                    found[int(path.name)] = (path / "cmdline").read_bytes()
            except OSError:
                continue
        return found

    def expect_no_process_left(self):
        try:
            wait_until(lambda: not self.processes())
        finally:
            for pid in self.processes():
                os.kill(pid, signal.SIGKILL)

    def child(self):
        """What it forks has the same command line for a moment, and is younger."""
        return min(pid for pid, line in self.processes().items() if line.endswith(b"lockstep-wandb\0"))

    def start(self, *command, **options):
        """As a shell does, in a process group of its own."""
        with Path("stderr").open("w") as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                process_group=0,
                **options,
            )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def expect_end(self, process, status):
        """Returns the rest of its output."""
        output, _ = process.communicate(timeout=PATIENCE)
        self.assertEqual(process.returncode, status, Path("stderr").read_text())
        return output

    def run_program(self, *command, status=0):
        return self.expect_end(self.start(*command), status)

    def tell(self, logger, line):
        logger.stdin.write(line + b"\n")
        logger.stdin.flush()
        self.assertEqual(logger.stdout.readline(), b"logged\n")

    def complaints(self):
        lines = Path("stderr").read_text().splitlines()
        return [line for line in lines if line.startswith("lockstep: ") and "W&B" in line]

    def test_two_ranks_make_one_run_with_every_step(self):
        self.run_program(*TWO_RANKS, *TWO_MODELS, "--steps", "12", *WANDB)
        [run] = stored_runs()
        self.assertEqual([step for step, _ in run.series("loss")], list(range(1, 13)))
        self.assertEqual(numbers_of(run.rows), local_values())
        self.assertEqual((run.info.project, run.exit_codes), ("trial", [0]))
        self.assertIn(
            ("*", "global_step"), [(metric.glob_name, metric.step_metric) for metric in run.metrics]
        )
        self.assertEqual(self.complaints(), [])

    def test_images_text_settings_nan_and_awkward_names_arrive(self):
        del os.environ["WANDB_MODE"]
        os.environ["WANDB_NOTES"] = "from a variable"
        self.run_program(BIN / "wandb_logger", "awkward", status=1)
        self.assertEqual(self.complaints(), [])
        [run] = stored_runs()
        info = run.info
        self.assertEqual(
            (info.project, info.entity, info.display_name, info.run_group, list(info.tags), info.notes),
            ("awkward", "team", "'); raise SystemExit #", "group é", ["a,b", 'c"d'], "from a variable"),
        )
        self.assertEqual(run.exit_codes, [1])
        odd = '../a "b"\\\n*[é\\xff\0'
        first, second = numbers_of(run.rows)
        self.assertTrue(math.isnan(first.pop("nan")))
        self.assertEqual(first, {"low": -math.inf, "third": 1 / 3, "global_step": 5})
        renamed = {"logged/": 2, "logged/_step": 3, "logged/global_step": 4}
        self.assertEqual(second, {odd: 1, **renamed, "a.b": 5, "a": 6, "global_step": 2})

        [(step, image)] = run.series(odd.replace("\0", "\\x00"))
        with Image.open(run.files / image["path"]) as picture:
            pixels = picture.convert("L").tobytes()
            self.assertEqual((step, picture.size, pixels), (6, (3, 2), bytes(range(0, 256, 51))))
        [text] = [value for name, value in run.rows[3].items() if name.startswith("n" * 190)]
        self.assertIn("&lt;script&gt;é\\xff&lt;/script&gt;\n", (run.files / text["path"]).read_text())
        del run.config["_wandb"]
        settings = {"lr": 0.2, "layers": 6, "logged/_wandb": True, "seed": 2**63 - 1, odd: odd}
        self.assertEqual(run.config, {**settings, "data": " wandb-artifact://a/b/c:v0"})

    def test_ctrl_c_saves_and_finishes_and_a_resume_continues_the_run(self):
        os.environ |= {"WANDB_MODE": "online", "WANDB_API_KEY": KEY}
        self.run_program(*TWO_MODELS, "--steps", "2")
        with Path("one.tsv").open() as inherited:
            trainer = self.start(*TWO_MODELS, "--steps", FOR_EVER, *WANDB, pass_fds=[inherited.fileno()])
        wait_until(lambda: len(local_log()) >= 5)
        self.assertFalse([line for line in self.processes().values() if KEY.encode() in line])
        self.assertEqual(os.getsid(self.child()), self.child())
        held = [str(path.resolve()) for path in Path(f"/proc/{self.child()}/fd").iterdir()]
        self.assertFalse([path for path in held if path.endswith("one.tsv")])
        os.killpg(trainer.pid, signal.SIGINT)
        self.expect_end(trainer, 130)
        self.assertEqual(self.complaints(), [])

        steps = len(local_log())
        self.run_program(*TWO_RANKS, *TWO_MODELS, "--steps", str(steps + 2), *WANDB)
        self.assertEqual((len(self.service.run_ids), self.service.exit_codes), (1, [130, 0]))
        self.assertEqual(numbers_of(self.service.rows), local_values()[2:])
        self.assertEqual([row["_step"] for row in self.service.rows], list(range(steps)))
        for path in filter(Path.is_file, Path().rglob("*")):
            self.assertNotIn(KEY.encode(), path.read_bytes(), path)

        self.run_program(*TWO_MODELS, "--steps", str(steps + 3))
        self.assertEqual([line["step"] for line in local_log()], list(range(1, steps + 4)))

    def test_the_run_of_a_killed_trainer_is_finished_as_failed(self):
        trainer = self.start(*TWO_RANKS, *TWO_MODELS, "--steps", FOR_EVER, *WANDB)
        wait_until(lambda: len(local_log()) >= 5)
        os.killpg(trainer.pid, signal.SIGKILL)
        self.expect_end(trainer, -signal.SIGKILL)
        self.expect_no_process_left()
        [run] = stored_runs()
        self.assertEqual(run.exit_codes, [1])
        self.assertEqual(numbers_of(run.rows)[:4], local_values()[:4])

    def test_a_service_that_takes_nothing_keeps_no_process_alive_after_a_kill(self):
        os.environ |= {"WANDB_MODE": "online", "WANDB_API_KEY": KEY}
        self.service.takes_uploads = False
        logger = self.start(BIN / "wandb_logger", "on_demand")
        self.assertEqual(logger.stdout.readline(), b"started\n")
        self.tell(logger, b"")
        wait_until(lambda: self.service.run_ids)
        logger.kill()
        killed = time.monotonic()
        self.expect_no_process_left()
        # The program's finish_timeout is 3 s.
        self.assertTrue(2.5 < time.monotonic() - killed < 15)
        [run] = stored_runs()
        self.assertEqual((run.series("x"), run.exit_codes), ([(1, 1)], [1]))

    def test_training_goes_on_when_the_child_is_killed(self):
        trainer = self.start(*TWO_MODELS, "--steps", FOR_EVER, *WANDB)
        wait_until(lambda: len(local_log()) >= 3)
        os.kill(self.child(), signal.SIGKILL)
        steps = len(local_log()) + 20
        wait_until(lambda: len(local_log()) >= steps)
        trainer.terminate()
        self.expect_end(trainer, 130)
        death, count = self.complaints()
        self.assertIn("killed by signal 9", death)
        self.assertRegex(count, rf"^lockstep: \d\d+ of {len(local_log())} records did not reach W&B$")

    def test_a_stalled_child_is_reported_once_and_its_queue_is_bounded(self):
        logger = self.start(BIN / "wandb_logger", "on_demand")
        self.assertEqual(logger.stdout.readline(), b"started\n")
        os.kill(self.child(), signal.SIGSTOP)
        self.tell(logger, b"")
        wait_until(self.complaints)
        before = resident_mebibytes(logger.pid)
        self.tell(logger, b"flood")
        self.assertLess(resident_mebibytes(logger.pid) - before, 90)
        self.assertEqual(self.expect_end(logger, 0), b"lost 121\n")
        stall, deadline, _ = self.complaints()
        self.assertIn("has taken no record for 3 s", stall)
        self.assertIn("did not finish the run within 3 s", deadline)

    def test_the_run_is_whole_when_stderr_cannot_be_written(self):
        self.run_program("sh", "-c", 'exec "$@" 2>/dev/full', "sh", *TWO_MODELS, "--steps", "3", *WANDB)
        [run] = stored_runs()
        self.assertEqual((numbers_of(run.rows), run.exit_codes), (local_values(), [0]))

    def test_a_missing_package_is_an_error_before_training(self):
        Path("bare").mkdir()
        Path("bare/python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
        Path("bare/python3").chmod(0o755)
        os.environ["PATH"] = str(Path("bare").resolve())
        # The folder in which W&B keeps its runs is not the package.
        Path("wandb").mkdir()
        Path("sweep.yaml").write_text("{method: grid, parameters: {steps: {value: 1}}}")
        for command in (TWO_MODELS, [*TWO_RANKS, *TWO_MODELS], [*SWEEP, "--config", "sweep.yaml"]):
            self.run_program(*command, *WANDB, status=1)
            self.assertRegex(Path("stderr").read_text(), "No module named 'wandb'.* -m pip install wandb")
            self.assertFalse(Path("out").exists())

    def test_a_missing_or_wrong_login_is_an_error_before_training(self):
        os.environ["WANDB_MODE"] = "online"
        for variables in ({}, {"WANDB_API_KEY": KEY[::-1]}):
            os.environ |= variables
            self.run_program(*TWO_MODELS, *WANDB, status=1)
            self.assertRegex(
                Path("stderr").read_text(), "two_models: WandbTracker: cannot log in.*wandb login"
            )
            self.assertNotIn(KEY[::-1], Path("stderr").read_text())
            self.assertFalse(Path("out").exists())

    def test_a_trial_of_the_agent_joins_its_run_and_ends_well_when_stopped(self):
        os.environ |= {
            "WANDB_SILENT": "true",
            "WANDB_SWEEP_ID": "sweep1",
            "WANDB_PROJECT": "swept",
            "WANDB_ENTITY": "team",
        }
        agent = Agent(api=None, queue=None, sweep_id="sweep1")
        agent._sweep_command = ["${env}", *map(str, TWO_RANKS), "${program}", *SWEEP[1:]]
        settings = {"lr": 2e-05, "optimizer": "adafactor", "precision": None, "steps": int(FOR_EVER)}
        arguments = {name: {"value": value} for name, value in settings.items()}
        agent._command_run({"run_id": "run1", "program": str(SWEEP[0]), "args": arguments})
        trial = agent._run_processes["run1"]
        self.addCleanup(trial.kill)
        wait_until(lambda: trial.poll() is not None or len(local_values("out/run1")) >= 5)
        agent._command_stop({"run_id": "run1"})
        self.assertEqual(trial.wait(Agent.KILL_DELAY), 0)

        [run] = stored_runs()
        info = run.info
        self.assertEqual(
            (info.run_id, info.sweep_id, info.project, info.entity), ("run1", "sweep1", "swept", "team")
        )
        self.assertEqual(run.exit_codes, [0])
        self.assertEqual({name: run.config[name] for name in settings}, settings)
        trained_with = local_log("out/run1")[1]["config"]
        self.assertEqual((trained_with["lr"], trained_with["optimizer"]), (2e-05, "adafactor"))
        self.assertEqual(numbers_of(run.rows), local_values("out/run1"))
        self.assertEqual(run.series("loss")[0][0], 1)

    def test_each_trial_of_a_local_sweep_has_its_run_and_hyperband_stops_one(self):
        Path("sweep.yaml").write_text(
            "{method: grid, early_terminate: {type: hyperband, min_iter: 2},"
            " parameters: {lr: {values: [0.003, 0.000001]}, steps: {value: 3}}}"
        )
        output = self.run_program(*SWEEP, "--config", "sweep.yaml", *WANDB)
        self.assertRegex(output, rb"trial 1: .* stopped early")
        runs = stored_runs()
        self.assertEqual(
            [
                (run.info.run_group, run.info.display_name, run.config["lr"], len(run.series("loss")))
                for run in runs
            ],
            [("out", "trial-0000", 0.003, 3), ("out", "trial-0001", 0.000001, 2)],
        )
        self.assertNotEqual(runs[0].info.run_id, runs[1].info.run_id)
        for run in runs:
            self.assertEqual(numbers_of(run.rows), local_values(f"out/{run.info.display_name}"))

    def test_the_other_samples_log_all_that_they_log_locally(self):
        self.run_program(BIN / "plateau", "--data", "data", "--out", "a", "--epochs", "2", *WANDB)
        self.run_program(
            BIN / "encoder_decoder", "train", "--data", "one.tsv", "--out", "b", "--steps", "1", *WANDB
        )
        self.run_program(BIN / "wgan_gp", "--data", "data", "--out", "c", "--iterations", "1", *WANDB)
        plateau, t5, gan = stored_runs()
        for run, folder in ((plateau, "a"), (t5, "b/logs"), (gan, "c")):
            self.assertTrue(run.rows)
            self.assertEqual((numbers_of(run.rows), run.exit_codes), (local_values(folder), [0]))
        self.assertLessEqual(local_log("b/logs")[0]["config"].items(), t5.config.items())
        [(_, image)] = gan.series("samples")
        [local_image] = Path("c/metrics-images").iterdir()
        self.assertEqual((gan.files / image["path"]).read_bytes(), local_image.read_bytes())


if __name__ == "__main__":
    unittest.main()
