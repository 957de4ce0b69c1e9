"""For paged_runner.py: a drafter without a model. It guesses that a text goes on as it did before."""

from dataclasses import dataclass

_LONGEST_MATCH, _DEEPEST = 3, 6


@dataclass
class Draft:
    """A tree of guesses. Its root, token 0, is the last token that is certain."""

    tokens: list[int]
    parents: list[int]
    depths: list[int]

    def child(self, parent: int, token: int) -> int | None:
        return next(
            (at for at, pair in enumerate(zip(self.parents, self.tokens, strict=True)) if pair == (parent, token)), None
        )

    def accepted(self, best: list[int]) -> list[int]:
        """The path on which each guess is the model's own choice. `best` has that choice after each token."""
        path = [0]
        while (child := self.child(path[-1], best[path[-1]])) is not None:
            path.append(child)
        return path


def draft(text: list[int], size: int) -> Draft:
    """At most `size` tokens: what followed earlier places that look like the text's end, the closest matches first."""
    tree = Draft(text[-1:], [-1], [0])
    for match in range(_LONGEST_MATCH, 0, -1):
        for end in range(len(text) - 1, match - 1, -1):
            if text[end - match : end] != text[-match:]:
                continue
            parent = 0
            for token in text[end : end + _DEEPEST]:
                if (child := tree.child(parent, token)) is None:
                    if len(tree.tokens) >= size:
                        return tree
                    child = len(tree.tokens)
                    tree.tokens.append(token)
                    tree.parents.append(parent)
                    tree.depths.append(tree.depths[parent] + 1)
                parent = child
    return tree
