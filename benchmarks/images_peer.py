"""Runs transformers for images.py, and times a conversation's first token.

python benchmarks/images_peer.py FOLDER THREADS
"""

import json
import sys
import time


def main(folder: str, threads: str) -> None:
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3 import Idefics3ImageProcessorPil

    torch.set_num_threads(int(threads))
    # SmolVLM2's own processor needs torchvision for video, and treats images as this one does.
    settings = Idefics3Processor.get_processor_dict(folder)[0]
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
        image_seq_len=settings["image_seq_len"],
        chat_template=settings["chat_template"],
    )
    model = AutoModelForImageTextToText.from_pretrained(folder)
    for line in sys.stdin:
        job = json.loads(line)
        model.to(getattr(torch, job["dtype"]))
        began = time.perf_counter()
        inputs = processor.apply_chat_template(
            job["messages"],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
        seconds = time.perf_counter() - began
        print(json.dumps({"seconds": seconds, "tokens": inputs["input_ids"].numel()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
