"""Compare `language_model` and `image_classifier` with `transformers`, PEFT and timm, on real folders.

Of a language model or its adapters: token ids, the loss and greedy output. Of a T5: token ids. Of a ResNet:
the likeliest classes of the photographs under --images.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

DOCUMENT = Path(__file__).parents[2] / "docs/tutorial.md"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in 1984,", "Größe"]
# Ranges of Unicode: a dozen scripts, accents, signs, compatibility forms and emoji.
SCRIPTS = [
    (0x21, 0x7E),
    (0xA1, 0x24F),
    (0x300, 0x36F),
    (0x370, 0x3FF),
    (0x400, 0x4FF),
    (0x5D0, 0x5EA),
    (0x620, 0x66F),
    (0x900, 0x97F),
    (0xE01, 0xE5B),
    (0x1100, 0x11FF),
    (0x2010, 0x27BF),
    (0x3041, 0x30FF),
    (0x4E00, 0x9FA5),
    (0xAC00, 0xD7A3),
    (0xFB00, 0xFFEE),
    (0x1F300, 0x1FAF6),
]
SPACES = [*" " * 12, "", "", "  ", "   ", *"\t\v\f\x1c\x85\xa0\u180e\u2003\u200b\u200d\u2028\u3000\ufe0f"]


def random_texts(added, count):
    draw = random.Random(0)
    words = DOCUMENT.read_text().split()

    def word():
        kind = draw.random()
        if kind < 0.45:
            return draw.choice(words if kind < 0.4 else added)
        first, last = draw.choice(SCRIPTS)
        letters = (chr(draw.randint(first, last)) for _ in range(draw.randint(1, 6)))
        return "".join(c for c in letters if unicodedata.category(c) != "Cn" and c != "\ufeff")

    return [
        draw.choice(SPACES) + "".join(word() + draw.choice(SPACES) for _ in range(draw.randint(0, 12)))
        for _ in range(count)
    ]


def run(program, *arguments, lines=()):
    text = "".join(line + "\n" for line in lines).encode()
    output = subprocess.run([program, *arguments], input=text, stdout=subprocess.PIPE, check=True).stdout
    return output.decode().removesuffix("\n")


def report(what, cases, ours, theirs):
    wrong = [row for row in zip(cases, ours, theirs, strict=True) if row[1] != row[2]]
    print(f"  {what}: {len(cases) - len(wrong)} of {len(cases)} equal", *map(ascii, wrong[:3]), sep="\n    ")
    return not wrong


def compare_text_model(program, folder, count):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = random_texts(list(tokenizer.get_added_vocab()), count)
    ours = run(program, "tokenize", "--model", folder, lines=texts).split("\n")
    passed = report("ids", texts, ours, [" ".join(map(str, ids)) for ids in tokenizer(texts).input_ids])
    if "T5" in type(tokenizer).__name__:
        return passed

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    text = DOCUMENT.read_text()[: min(2000, model.config.max_position_embeddings)]
    ids = tokenizer(text, return_tensors="pt").input_ids
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, end="", file=file, flush=True)
        loss = float(run(program, "score", "--model", folder, "--data", file.name).split()[-1])
    difference = abs(loss - model(ids, labels=ids).loss.item())
    print(f"  the loss {loss} over {ids.numel()} tokens differs by {difference:.1e}")

    def greedy(prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=32, do_sample=False, pad_token_id=0)
        return tokenizer.decode(output[0, ids.numel() :], skip_special_tokens=True)

    ours = [
        run(program, "generate", "--model", folder, "--max-new-tokens=32", "--prompt", p) for p in PROMPTS
    ]
    return report("greedy output", PROMPTS, ours, list(map(greedy, PROMPTS))) and passed and difference < 1e-4


def compare_resnet(program, folder, images):
    import timm
    from PIL import Image

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    names = model.pretrained_cfg.get("label_names") or list(map(str, range(model.num_classes)))
    files = sorted(str(p) for p in images.rglob("*") if p.suffix.lower() in {".jpg", ".jpeg", ".png"})[:200]
    ours = [line.split("\t") for line in run(program, "predict", "--model", folder, lines=files).split("\n")]
    theirs = [model(transform(Image.open(file).convert("RGB"))[None])[0].softmax(0).max(0) for file in files]
    difference = max(abs(float(a[1]) - b.values.item()) for a, b in zip(ours, theirs, strict=True))
    print(f"  the top probability differs by at most {difference:.1e}")
    return report("top class", files, [row[0] for row in ours], [names[row.indices] for row in theirs])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--programs", type=Path, default=DOCUMENT.parents[1] / "build/bin")
    parser.add_argument("--images", type=Path, default=DOCUMENT.parent)
    parser.add_argument("--texts", type=int, default=10000)
    args = parser.parse_args()
    passed = True
    for folder in args.folders:
        print(folder)
        config = folder / "config.json"
        if config.exists() and "architecture" in json.loads(config.read_text()):
            passed &= compare_resnet(args.programs / "image_classifier", folder, args.images)
        else:
            passed &= compare_text_model(args.programs / "language_model", folder, args.texts)
    sys.exit(0 if passed else "compare_hub.py: the results differ")


if __name__ == "__main__":
    main()
