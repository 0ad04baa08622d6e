"""Runs a vision tower, and a language model on its embeddings, without a scheduler."""

import numpy as np

from lucebox.engine import ImageSpan, Weights
from lucebox.loader.vision import TowerRecipe
from lucebox.models.vision import Grid
from lucebox.runtime.tower_program import TowerProgram
from lucebox.settings import load_settings
from support.stepping import chain, device_for, sequence_of


def runner(tower, kernels=None, quant="none"):
    """Returns a `RunPass` for `tower.encode`, with the types that the daemon would choose."""
    device = device_for(kernels)
    recipe = TowerRecipe(tower, load_settings(quant=quant), device)
    return TowerProgram(tower.graph, Weights(device, recipe.tensors), recipe.limits).run


def embeddings_of(tower, image, kernels=None, quant="none"):
    return tower.encode(image, runner(tower, kernels, quant))


def prompt_with(tower, tokenizer, before, layout, after):
    """Returns the tokens of an image between two texts, and the spans of its grids."""
    tokens = []
    spans = []
    text = before
    for piece in layout:
        if isinstance(piece, Grid):
            tokens += tokenizer.encode(text)
            spans.append(ImageSpan(len(tokens), *piece, tower.is_bidirectional))
            tokens += tokenizer.encode(tower.row_token) * piece.cells
            text = ""
        else:
            text += piece
    return tokens + tokenizer.encode(text + after), tuple(spans)


def logits_with(program, tokens, spans, embeddings, positions, chunk=None):
    """Returns the logits at some positions of a prompt. Without `chunk`, it takes one step."""
    places = [position for span in spans for position in range(span.start, span.end)]
    by_position = dict(zip(places, embeddings, strict=True))
    sequence = sequence_of(tokens)
    sequence.images = spans
    before_sampling = program.graph.ops[program.graph.passes[0][-2]]
    chunk = chunk or len(tokens)
    logits = []
    for start in range(0, len(tokens), chunk):
        rows = chain(tokens[start : start + chunk], start, outputs=positions)
        inputs = []
        for index, row in enumerate(rows):
            if row.position in by_position:
                rows[index] = row._replace(input=len(inputs))
                inputs.append(by_position[row.position])
        logits.append(program.trace(rows, [sequence], before_sampling, inputs or None)[0])
    return np.concatenate(logits)
