import torch


def error(actual, expected):
    """The relative norm of the difference. A NaN makes it infinite."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def worst_row_error(actual, expected):
    return max(error(a, e) for a, e in zip(actual, expected, strict=True))


def typical_error(actual, expected):
    """Over tokens. A few are far off, where a near tie sent them to another expert."""
    errors = [error(a, e) for a, e in zip(actual, expected, strict=True)]
    return float(torch.tensor(errors).median())


def divergence(logits, original):
    """The mean KL divergence from the original's distributions."""
    own, wanted = logits.double().log_softmax(-1), original.double().log_softmax(-1)
    return float((wanted.exp() * (wanted - own)).sum(-1).mean())
