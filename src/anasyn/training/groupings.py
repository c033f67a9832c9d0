"""Choose the tree or the code: from the user's own, or from which classes look alike."""

import torch

from anasyn import processes
from anasyn.configs import Code, Tree
from anasyn.errors import AnasynError
from anasyn.grouping import codes, trees
from anasyn.grouping.names import read_json
from anasyn.grouping.splits import greedy_tree
from anasyn.training.embedding import Embedding, embed
from anasyn.training.run import Run
from anasyn.training.sizes import FEW_CLASSES


def choose_tree(config: Tree, run: Run, embedding: Embedding | None = None) -> trees.Branch:
    splits, classes = config.splits, range(len(run.classes))
    if splits == "naive" or (splits == "greedy" and len(classes) == 2):
        return trees.grow(classes, trees.halves)
    if splits == "greedy":
        latents = embedding or embed(config, run)
        return processes.from_main(lambda: greedy_tree(latents.distances()))
    if isinstance(splits, str):
        forms = 'Use greedy, naive, or a JSON file that holds a list such as [["a", "b"], "c"].'
        splits = read_json(splits, forms)
    return trees.read_tree(splits, run.classes)


def _default_bits(classes: int) -> int:
    """With many classes, those of a Hamming code, which corrects any one wrong bit."""
    bits = fewest = codes.fewest_bits(classes)
    while classes > FEW_CLASSES and 2 ** (bits - fewest) <= bits:
        bits += 1
    return bits


def choose_code(config: Code, run: Run) -> torch.Tensor:
    rows, classes = config.codebook, len(run.classes)
    if rows == "similar":
        bits = config.bits or _default_bits(classes)
        codes.check_bits(classes, bits)
        latents = embed(config, run)
        return processes.from_main(lambda: codes.similar_code(latents.distances(), bits))
    if rows == "thesis":
        codebook = codes.thesis_code(classes)
    else:
        forms = 'Use similar, thesis, or a JSON file such as {"a": "01", "b": "10", "c": "11"}.'
        codebook = codes.read_code(
            read_json(rows, forms) if isinstance(rows, str) else rows, run.classes
        )
    if config.bits not in (None, codebook.shape[1]):
        raise AnasynError(f"That code has {codebook.shape[1]} bits. Leave bits out.")
    return codebook
