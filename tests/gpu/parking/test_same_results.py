"""Seeded random programs observe the same with parks between their cells as without.

The simulator copies bytes and computes nothing, so a program computes its values on the CPU, and
overwrites what the GPU has computed before anything reads that.
"""

import random

import pytest
from gpu.parking.conftest import HELPERS

NAMES = "abcdef"
START = f"""
torch.manual_seed(0); _filling.manual_seed(0)
{", ".join(NAMES)} = (filled(12) for _ in {NAMES!r})
model = torch.nn.Linear(4, 3).cuda()
optimizer = torch.optim.Adam(model.parameters())
kept, place, loss = [], torch.device("cuda"), None

def overwrite(*tensors):
    for value in tensors:
        value.data.copy_(filled(*value.shape, dtype=value.dtype, device="cpu"))
def trained():
    states = [value for state in optimizer.state.values() for value in state.values()]
    return [*model.parameters(), *states]
def observed():
    named = [globals()[name] for name in {NAMES!r} if name in globals()]
    tensors = [*named, *kept, *trained()]
    all_but_ids = [fact[1:] if isinstance(fact[0], int) else fact for fact in facts(tensors)]
    graphs = [type(value.grad_fn).__name__ for value in (*tensors, loss) if value is not None]
    randomness = torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()
    digest = hashlib.sha256(repr(randomness).encode()).hexdigest()
    return all_but_ids, [places([value]) for value in tensors], graphs, str(place), digest
"""
#: ``{x}`` and ``{y}`` are names. Some fail, as with a name that is deleted, and that is compared.
STATEMENTS = [
    "{x} = filled(12)",
    "{x} = torch.rand(12).to(place)",
    "{x} = {y}",
    "{x} = {y}[2:]",
    "{x} = {y}.detach()",
    "{x} = {y}.clone()",
    "{x} = ({y}.cpu() * 2).cuda()",
    "{x} = torch.nn.Parameter(filled(12)); {x}.grad = filled(12)",
    "{x}[1:3].copy_(torch.rand(2))",
    "{x}.to({x}.device).copy_(torch.rand({x}.shape))",
    "{x}.data = filled(12)",
    "kept.append({x}.cpu())",
    "kept.append(torch.as_tensor({x}, device='cpu'))",
    "kept.append({x}.type(torch.FloatTensor))",
    "kept.append({x}.type_as(torch.zeros(1)))",
    "kept.append({x}.view(2, -1).t())",
    "kept += model.state_dict().values()",
    "del kept[:2]",
    "del {x}",
    "place = {x}.device",
    "model.half(); overwrite(*model.parameters()); model.zero_grad(); loss = None",
    "loss = (model.weight * model.weight).sum()",
    "loss.backward(); overwrite(model.weight.grad)",
    "optimizer.step(); overwrite(*(value for value in trained() if value.is_cuda))",
]
READ = "open('read', 'w').write(repr({x}.tolist()));"
CELLS = 25


def program(seed):
    """Each step is a cell, whether a park comes first, and the cells that run while that lasts."""
    chance = random.Random(seed)

    def one_of(templates):
        return chance.choice(templates).format(x=chance.choice(NAMES), y=chance.choice(NAMES))

    return [
        (one_of(STATEMENTS), chance.random() < 0.5, [one_of(STATEMENTS), one_of([READ])])
        for _ in range(CELLS)
    ]


def run(kernel, steps, *, with_parks):
    """Return all that the program can observe, after each of its cells."""
    kernel.run(f"get_ipython().reset(new_session=False)\n{HELPERS}\n{START}")
    read, seen = kernel.directory / "read", []
    for cell, parks, (meanwhile, reading) in steps:
        if parks:
            read.write_text("")
            if with_parks:
                kernel.park()
            # Only a deletion outlasts a cell without the GPU.
            if with_parks or meanwhile.startswith("del "):
                kernel.attempt(f"# without GPU\n{meanwhile};")
            seen.append(
                (kernel.attempt(f"# without GPU\n{reading}").get("ename"), read.read_text())
            )
            kernel.resume()
        seen.append((cell, kernel.attempt(f"{cell};").get("ename"), kernel.get("observed()")))
    return seen


@pytest.mark.parametrize("seed", range(2))
def test_parks_change_nothing_that_a_program_can_observe(kernel, seed):
    steps = program(seed)
    undisturbed = run(kernel, steps, with_parks=False)
    for actual, expected in zip(run(kernel, steps, with_parks=True), undisturbed, strict=True):
        assert actual == expected
