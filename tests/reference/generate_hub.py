"""Write tiny tokenizers, language models, adapters, ResNets and images, and the results to match.

They come from `transformers`, `tokenizers`, PEFT, timm and Pillow. Weights are random, and vocabularies are
learnt from the sentences of generate_t5.py.
"""

import json
import shutil
import tempfile
from pathlib import Path

import peft
import timm
import torch
import transformers as tf
from generate_t5 import CORPUS
from PIL import Image
from safetensors.torch import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from timm.models import resnet
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from torchvision.transforms.functional import pil_to_tensor

OUT = Path(__file__).with_name("hub")
TEXTS = [
    "",
    " The dog's  2024 cats,\tisn't it?!\r\n\n  ",
    "SAß \ufb01ne İ e\u0301\u0323 é \u1112\u1161 \u180e\u00a0x ½",
    "日本 👩\u200d👧 the--cat-- -",
    "<s>the <sep> cat<sep>s  <mask>  sat Word word, words </s>",
]
LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BEHAVIORS = ["removed", "isolated", "contiguous", "merged_with_previous", "merged_with_next"]


def trained_models():
    specials = ["<unk>", "<s>", "</s>"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in sorted(set("".join(TEXTS).encode()))]
    alphabet = sorted(set(pre.ByteLevel(use_regex=False).pre_tokenize_str("".join(TEXTS))[0][0]))
    plans = {
        "bytes": (
            models.BPE(),
            pre.ByteLevel(),
            trainers.BpeTrainer(vocab_size=130, special_tokens=specials, initial_alphabet=alphabet),
        ),
        "fallback": (
            models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True),
            pre.Metaspace(),
            trainers.BpeTrainer(vocab_size=130, special_tokens=specials + byte_tokens),
        ),
        "unigram": (
            models.Unigram(),
            pre.Metaspace(),
            trainers.UnigramTrainer(special_tokens=specials + byte_tokens, unk_token="<unk>"),
        ),
    }
    found = {}
    for name, (model, splitter, trainer) in plans.items():
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer = splitter
        tokenizer.train_from_iterator(CORPUS * 3, trainer)
        found[name] = json.loads(tokenizer.to_str())["model"]
    return found


def pipelines():
    """By name: the model, its options, the stages, and the class in tokenizer_config.json."""
    n, d = normalizers, decoders
    byte_level = {"pre_tokenizer": pre.ByteLevel(), "decoder": d.ByteLevel()}
    metaspace = {"pre_tokenizer": pre.Metaspace(), "decoder": d.Metaspace()}
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    llama_2 = {
        "normalizer": n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]),
        "decoder": d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)]),
        "post_processor": start,
    }
    llama_3 = byte_level | {
        "normalizer": n.NFC(),
        "pre_tokenizer": pre.Sequence(
            [pre.Split(Regex(LLAMA_3), "isolated"), pre.ByteLevel(False, use_regex=False)]
        ),
        "post_processor": processors.Sequence([processors.ByteLevel(), start]),
    }
    digits = byte_level | {"pre_tokenizer": pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])}
    cleaning = n.Sequence(
        [n.NFKD(), n.StripAccents(), n.Lowercase(), n.Strip(), n.Replace(Regex(r"\s+"), " ")]
    )
    plain = "TokenizersBackend"
    found = {
        "byte level": ("bytes", {}, byte_level, plain),
        "llama 3": ("bytes", {"ignore_merges": True}, llama_3, plain),
        "digits": ("bytes", {}, digits, plain),
        "digits under GPT-2's class": ("bytes", {}, digits, "GPT2Tokenizer"),
        "llama 2": ("fallback", {}, llama_2, plain),
        "llama 2 under its class": ("fallback", {}, llama_2, "LlamaTokenizer"),
        "unknown": (
            "fallback",
            {"byte_fallback": False},
            {"pre_tokenizer": pre.Whitespace(), "normalizer": n.NFD()},
            plain,
        ),
        "unigram": ("unigram", {}, metaspace | {"normalizer": cleaning}, plain),
        "unigram with bytes": (
            "unigram",
            {"byte_fallback": True},
            metaspace | {"normalizer": n.NFKC()},
            plain,
        ),
    }
    spiece = ModelProto.FromString((OUT.with_name("t5") / "relu/spiece.model").read_bytes())
    table = n.Precompiled(spiece.normalizer_spec.precompiled_charsmap)
    found["precompiled"] = ("unigram", {}, metaspace | {"normalizer": table}, plain)
    for behavior in BEHAVIORS:
        stages = [pre.Split("-", behavior), pre.Punctuation(behavior), pre.Digits(), pre.Metaspace()]
        found[behavior] = ("fallback", {}, {"pre_tokenizer": pre.Sequence(stages)}, plain)
    return found


def write_tokenizers():
    vocabularies = trained_models()
    variants = []
    for name, (model, options, stages, kind) in pipelines().items():
        tokenizer = Tokenizer.from_str(json.dumps({"model": vocabularies[model] | options}))
        for stage, value in stages.items():
            setattr(tokenizer, stage, value)
        tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<mask>", lstrip=True, rstrip=True)])
        tokenizer.add_tokens([AddedToken("<sep>", normalized=False), AddedToken("word", single_word=True)])
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(f"{folder}/tokenizer.json")
            Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
            loaded = tf.AutoTokenizer.from_pretrained(folder)
        rows = [loaded(text).input_ids for text in TEXTS]
        # Backwards, the bytes of a character come out of order.
        decoded = [[loaded.decode(ids), loaded.decode(ids[::-1], skip_special_tokens=True)] for ids in rows]
        description = json.loads(tokenizer.to_str()) | {"model": options}
        variants.append(
            {
                "name": name,
                "model": model,
                "class": kind,
                "file": description,
                "ids": rows,
                "decoded": decoded,
            }
        )
    lines = [{"texts": TEXTS, "models": vocabularies}, *variants]
    (OUT / "tokenizers.jsonl").write_text(
        "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    )


def randomize(model):
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if value.is_floating_point():
                is_scale = value.dim() == 1 and not name.endswith(("bias", "mean"))
                value.uniform_(0.5, 1.5) if is_scale else value.normal_(
                    0, value[0].numel() ** -0.5 if value.dim() > 1 else 0.2
                )
                value.copy_(value.bfloat16())  # so that the files can be half the size
    return model.eval()


def write_language_models():
    common = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    rope = {
        "rope_type": "llama3",
        "rope_theta": 100.0,
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    }
    configs = {
        "gpt2": tf.GPT2Config(
            n_embd=8, n_head=2, n_layer=2, n_positions=32, scale_attn_by_inverse_layer_idx=True, **common
        ),
        "llama": tf.LlamaConfig(
            hidden_size=8,
            intermediate_size=12,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=8,
            max_position_embeddings=32,
            attention_bias=True,
            rope_parameters=rope,
            **common,
        ),
    }
    for name, config in configs.items():
        model = randomize(tf.AutoModelForCausalLM.from_config(config))
        model.bfloat16().save_pretrained(OUT / name, max_shard_size="1GB" if name == "gpt2" else "8KB")
        model = tf.AutoModelForCausalLM.from_pretrained(OUT / name, dtype=torch.float64)
        ids = torch.randint(256, (2, 13))

        def loss_of(model, ids=ids):
            return torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.transpose(1, 2), ids[:, 1:])

        found = {"ids": ids, "loss": loss_of(model)}
        found["loss"].backward()
        found |= {
            f"gradient.{key}": p.grad for key, p in model.named_parameters() if ".0." in key and p.dim() == 1
        }
        prompts = [ids[:1, :5], ids[1:, :2]]
        found["greedy"] = torch.cat(
            [model.generate(p, max_new_tokens=8, eos_token_id=None)[:, -8:] for p in prompts]
        )

        settings = peft.LoraConfig(
            r=2,
            lora_alpha=3,
            target_modules="all-linear",
            init_lora_weights=False,
            task_type="CAUSAL_LM",
            use_rslora=name == "llama",
        )
        adapted = peft.get_peft_model(model, settings).eval()
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(OUT / f"{name}_lora", save_embedding_layers=False)
        (OUT / f"{name}_lora/README.md").unlink()
        found["lora_loss"] = loss_of(adapted)
        save_file(
            {key: value.detach().contiguous() for key, value in found.items()}, OUT / f"{name}.safetensors"
        )


def write_t5_variants():
    """Other configurations for the weights of t5/gated."""
    source = OUT.with_name("t5")
    batch = load_file(source / "gated.safetensors")
    variants = [
        {
            "model_type": "mt5",
            "architectures": ["MT5ForConditionalGeneration"],
            "scale_decoder_outputs": None,
        },
        {"feed_forward_proj": "gated-silu", "dense_act_fn": "silu"},
        {"dense_act_fn": "gelu"},
    ]
    losses = []
    for changes in variants:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(source / "gated/model.safetensors", folder)
            Path(folder, "config.json").write_text(
                json.dumps(json.loads((source / "gated/config.json").read_text()) | changes)
            )
            model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float64)
        losses.append([changes, model(batch["source"], batch["mask"], labels=batch["labels"]).loss.item()])
    (OUT / "t5_losses.json").write_text(json.dumps(losses, indent=1) + "\n")


def write_resnets():
    small = {"layers": (1, 2, 1, 1), "channels": (1, 2, 4, 8), "num_classes": 3}
    nets = {
        "resnet": resnet.ResNet(resnet.BasicBlock, **small),
        "resnext_d": resnet.ResNet(
            resnet.Bottleneck, cardinality=2, stem_type="deep", stem_width=2, avg_down=True, **small
        ),
    }
    found = {"images": torch.randn(1, 3, 19, 22).bfloat16()}
    for name, net in nets.items():
        (OUT / name).mkdir()
        save_file(randomize(net).bfloat16().state_dict(), OUT / name / "model.safetensors")
        found[name] = net.double()(found["images"].double()).detach()
    save_file(found, OUT / "resnets.safetensors")


def write_images():
    (OUT / "images").mkdir()
    noise = Image.fromarray(torch.randint(256, (5, 7, 4), dtype=torch.uint8).numpy()).resize((21, 13))
    files = {
        "colour.jpg": ("RGB", {}),
        "progressive.jpeg": ("RGB", {"progressive": True}),
        "grey.JPG": ("L", {}),
        "cmyk.jpg": ("CMYK", {}),
        "alpha.png": ("RGBA", {}),
        "grey_alpha.PNG": ("LA", {}),
        "palette.png": ("P", {}),
        "bits.png": ("1", {}),
    }
    found = {}
    for name, (mode, options) in files.items():
        image = Image.frombytes(mode, noise.size, noise.tobytes()) if mode == "CMYK" else noise.convert(mode)
        image.save(OUT / "images" / name, **options)
        found[name] = pil_to_tensor(Image.open(OUT / "images" / name).convert("RGB"))
    for mode, size in ("bicubic", 6), ("bilinear", 15):
        transform = timm.data.create_transform(size, interpolation=mode, crop_pct=0.8)
        found[mode] = transform(noise.convert("RGB"))
    save_file({key: value.contiguous() for key, value in found.items()}, OUT / "images.safetensors")


def main():
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    for write in write_tokenizers, write_language_models, write_t5_variants, write_resnets, write_images:
        torch.manual_seed(0)
        write()


if __name__ == "__main__":
    main()
