"""Fine-tunes a pretrained language model with transformers' Trainer and Popcorn, on a CPU or a GPU."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import popcorn

CHAT = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
ROLES = ("system", "user", "assistant", "tool")
QUESTIONS = {
    "Why does popcorn pop?": "Water inside the kernel turns to steam, until the hull bursts.",
    "Can I pop sweet corn?": "No. Its hull is too soft to hold the pressure.",
    "How should I store the kernels?": "In a closed jar, somewhere cool, so that they do not dry out.",
    "Some kernels never pop. What went wrong with those?": "They were too dry, or cracked.",
    "When do I add the salt?": "Right after popping, while the oil is still warm enough to hold it.",
    "How do I know that it is done?": "The pops come about two seconds apart.",
}
Chat = list[dict[str, str]]
Example = dict[str, list[int]]


def parse_chat(number: int, line: str) -> Chat:
    try:
        chat: Chat = json.loads(line)["messages"]
        well_formed = all(turn["role"] in ROLES and isinstance(turn["content"], str) for turn in chat)
        if well_formed and any(turn["role"] == "assistant" for turn in chat[1:]):
            return chat
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"line {number} is not a chat with a reply, and roles from {ROLES}. Expected one like {CHAT}")


def chat_examples(chats: list[Chat], tokenizer: Any, length: int) -> list[Example]:
    """One for each reply. A label of -100 keeps the prompt out of the loss."""
    examples = []
    for chat in chats:
        for reply in (place for place, turn in enumerate(chat) if place and turn["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(chat[:reply], add_generation_prompt=True)["input_ids"]
            ids = tokenizer.apply_chat_template(chat[: reply + 1])["input_ids"]
            labels = [-100] * len(prompt) + ids[len(prompt) :]
            examples.append({"input_ids": ids[-length:], "labels": labels[-length:]})
    return examples


def text_examples(text: str, tokenizer: Any, length: int) -> list[Example]:
    ids = tokenizer(text.strip(), verbose=False)["input_ids"]
    pieces = (ids[start : start + length] for start in range(0, len(ids) - 1, length))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def load_examples(path: Path | None, tokenizer: Any, length: int) -> list[Example]:
    if path is None:
        chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in QUESTIONS.items()]
        return chat_examples(chats, tokenizer, length)
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return text_examples(text, tokenizer, length)
    chats = [parse_chat(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return chat_examples(chats, tokenizer, length)


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def main(argv: list[str] | None = None) -> list[float]:
    """Returns each step's loss."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--data", type=Path, help=f"UTF-8 text, or .jsonl with lines like {CHAT}; else built-in chats")
    parser.add_argument("--steps", type=positive, default=20, help="optimizer steps")
    parser.add_argument("--batch-size", type=positive, default=4, help="examples in a step")
    parser.add_argument(
        "--length", type=positive, default=512, help="tokens in an example; a longer chat keeps its end"
    )
    parser.add_argument("--out", default="finetuned", help="the folder for the model")
    parser.add_argument("--unpatched", action="store_true", help="train without Popcorn, to compare")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    try:
        examples = load_examples(args.data, tokenizer, args.length)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.data or args.model}: {error}")
    if not examples:
        sys.exit(f"{args.data}: there is nothing to train on")

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if not args.unpatched:
        print(popcorn.patch(model))

    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
    )
    trainer = Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), examples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    print(f"saved in {args.out}")
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
