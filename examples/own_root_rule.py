"""A rule of your own that asks the server for a gradient, and so needs no honest majority."""

import numpy as np

import medianrl


def best_aligned(rows, context, state, keep=3):
    """The mean direction of the `keep` reports that agree best with the server's own episodes."""
    root = context.gradient(episodes=32)
    directions = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    agreement = directions @ root
    weights = np.bincount(agreement.argsort()[-keep:], minlength=len(rows)) / min(keep, len(rows))
    context.log("opposed", (agreement < 0).sum())
    return np.linalg.norm(root) * weights @ directions, weights, state


best_aligned.withstands_majority = True

if __name__ == "__main__":
    print(medianrl.train(aggregator=best_aligned, byzantine=6).evaluate().mean())
