"""Times a LoRA step beside PEFT, and tokenising beside `tokenizers`, on real folders and in turns."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import peft
import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]


def median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        run()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def lora_step(folder: Path, precision: str) -> Callable[[], None]:
    """The twin of pretrained.cc: two blocks of 256 tokens, rank 8 on all linear layers, and no dropout."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    ids = torch.randint(base.config.vocab_size, (2, 256))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()

    return step


def compare(what: str, ours: list[str], theirs: Callable[[], object], rounds: int) -> None:
    times = [(float(subprocess.check_output(ours)), median_ms(theirs)) for _ in range(rounds)]
    a, b = (statistics.median(side) for side in zip(*times, strict=True))
    print(f"  {what}: Lockstep {a:.0f} ms, theirs {b:.0f} ms, ratios", *(f"{y / x:.2f}" for x, y in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--program", default=str(ROOT / "build/bin/pretrained"))
    args = parser.parse_args()
    texts = [text for page in sorted(ROOT.glob("docs/*.md")) for text in page.read_text().split("\n\n")]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*(json.dumps({"text": text}) for text in texts), sep="\n", file=file, flush=True)
        for folder in args.folders:
            print(folder)
            ours = [args.program, "--model", str(folder), "--precision", args.precision]
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            # Its quickest call, which leaves out the offsets.
            encode = partial(tokenizer.backend_tokenizer.encode_batch_fast, texts)
            compare("tokenising the docs", [*ours, "--texts", file.name], encode, args.rounds)
            if "T5" not in type(tokenizer).__name__:
                compare("a LoRA step", ours, lora_step(folder, args.precision), args.rounds)


if __name__ == "__main__":
    main()
