"""Compare with a reference in float64."""


def error(actual, expected):
    """Relative error in norm. NaN passes no bound."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def wide(tensor):
    return tensor.detach().double().requires_grad_()
