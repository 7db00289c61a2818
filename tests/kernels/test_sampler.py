import pytest
import torch

from localmla.engine.kernels.interface import NOT_FINITE
from localmla.engine.kernels.reference import sampling_weights
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.engine.request import Sampling

SETTINGS = [
    Sampling(),
    Sampling(repetition_penalty=3.0, presence_penalty=1.0, frequency_penalty=2.0),
    Sampling(1.0),
    Sampling(0.7, top_k=5),
    Sampling(1.5, top_p=0.6),
    Sampling(1.0, min_p=0.2),
    Sampling(2.0, 40, 0.9, 0.05, 1.3, 0.5, -0.2),
    Sampling(1.0, top_p=0.0),
    Sampling(1e-30, top_k=10**6),
]


def state_for(logits):
    return SamplerState.create(*logits.shape, "cpu")


def draw(backend, logits, params, state):
    device = backend.device
    slots = torch.arange(len(logits), dtype=torch.int32, device=device).flip(0)
    state = SamplerState(*(table.flip(0).to(device) for table in state))
    params = torch.tensor(params, dtype=torch.float32, device=device)
    own = logits.to(device, copy=True)
    tokens = backend.kernels.sample(own, params, slots, state)
    assert torch.equal(own.cpu().nan_to_num(), logits.nan_to_num())
    return tokens.tolist(), state.seen.flip(0).cpu()


@pytest.mark.parametrize("vocabulary", [2051, 151936])
def test_each_draw_lands_in_its_tokens_share(backend, vocabulary):
    if vocabulary > 10**4:
        backend.skip_if_interpreted()
    shape = len(SETTINGS), vocabulary
    for draws in (torch.rand(shape[0]).tolist(), [0.0, 1 - 1e-9] * shape[0]):
        logits = torch.randn(shape) * 3
        seen = torch.randint(0, 8, shape, dtype=torch.int32) * (logits + torch.randn(shape) > 6)
        params = [
            sampling.params(number) for sampling, number in zip(SETTINGS, draws, strict=False)
        ]
        state = state_for(logits)._replace(seen=seen, bias=torch.randn(shape))
        state.allowed[::2].random_(-(2**31), 2**31)
        tokens, counted = draw(backend, logits, params, state)
        for row, token in enumerate(tokens):
            slot = SamplerState(*(table[row] for table in state))
            weights = sampling_weights(logits[row], slot, *params[row][:-1]).double()
            shares = weights / weights.sum()
            start = shares[:token].sum()
            assert shares[token] > 0, SETTINGS[row]
            assert start - 1e-4 <= draws[row] <= start + shares[token] + 1e-4, SETTINGS[row]
            seen[row, token] += 2
        assert torch.equal(counted, seen)


def _crowded_logits(kind, vocabulary):
    logits = torch.randn(vocabulary)
    if kind == "few ties":
        return (logits * 4).round() / 4
    if kind == "many ties":
        return (logits > 0).float()
    if kind == "neighbours":
        return logits.sort(descending=True).values
    return logits.where(torch.arange(vocabulary) % 997 == 5, -1e4)  # fewer than k have any weight


@pytest.mark.parametrize("kind", ["few ties", "many ties", "neighbours", "three likely"])
def test_cuts_hold_however_the_likeliest_tokens_lie(backend, kind):
    """Each draw is aimed at the middle of a token's share, which a wrong cut would move."""
    logits = _crowded_logits(kind, 2500)
    slot = SamplerState(*(table[0] for table in state_for(logits[None])))
    params, expected = [], []
    for sampling in (Sampling(1.0, 20), Sampling(1.0, 40, 0.8), Sampling(1.0, 300, 0.9)):
        weights = sampling_weights(logits, slot, *sampling.params(0)[:-1]).double()
        kept = weights.nonzero().flatten().tolist()
        for token in (kept[len(kept) // 2], kept[-1]):
            middle = (weights[:token].sum() + weights[token] / 2) / weights.sum()
            params.append(sampling.params(float(middle)))
            expected.append(token)
    logits = logits.repeat(len(params), 1)
    assert draw(backend, logits, params, state_for(logits))[0] == expected


def test_of_equal_logits_greedy_takes_the_first(backend):
    logits = torch.zeros(1, 3000)
    logits[0, [1500, 1501, 2900]] = 1
    assert draw(backend, logits, [Sampling().params(0.9)], state_for(logits))[0] == [1500]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_logit_that_is_not_finite_is_reported(backend, bad):
    logits = torch.randn(3, 1100)
    logits[:2, 1050] = bad
    params = [sampling.params(0.5) for sampling in (Sampling(), Sampling(1.0, 5), Sampling())]
    tokens, counted = draw(backend, logits, params, state_for(logits))
    assert tokens == [NOT_FINITE, NOT_FINITE, int(logits[2].argmax())]
    assert not counted[:2].any()


@pytest.mark.parametrize("count", [4, 131])
def test_tokens_that_the_host_has_not_seen_are_filled_in(backend, count):
    rows = [(5, 0, 5), (-1, 2, 9), (-1, 1, 0), (0, 2, 0)] * count
    tokens, slots, expected = torch.tensor(rows[:count], dtype=torch.int32).T.contiguous()
    sampled = torch.tensor([7, NOT_FINITE, 9], dtype=torch.int32)
    given = (tensor.to(backend.device) for tensor in (tokens, slots, sampled))
    assert backend.kernels.fill_in(*given).tolist() == expected.tolist()
