"""Cases for layers that are read in one step of 16: late faults, and cycles of that length."""

import torch
from faults import kit
from faults.kit import Net, adam, at, loop, mlp, sgd

CASES = []
case = kit.collect_into(CASES)

STEPS = 440


@case("repeated_batch")
def loader_gets_stuck_late():
    batches = [kit.vectors(step) for step in range(70)]
    model = mlp()
    return model, adam(model, 1e-3), loop(lambda step: batches[min(step, 69)], steps=STEPS)


@case("wrong_mode")
def batch_norm_left_in_eval_after_a_late_validation():
    model = kit.cnn()
    model[7].p = 0.0

    def validate():
        with torch.no_grad():
            model.eval()(kit.images(0)[0])

    return model, adam(model, 1e-3), loop(kit.images, steps=70, before=at(51, validate))


@case("no_gradient", "encoder")
def encoder_detached_late():
    cut = []

    def forward(m, x):
        hidden = m.encoder(x)
        return m.head(hidden.detach() if cut else hidden)

    model = Net(forward, encoder=mlp(widths=(16, 32, 32)), head=torch.nn.Linear(32, 4))
    return model, adam(model, 1e-3), loop(steps=520, before=at(70, lambda: cut.append(True)))


@case()
def epoch_of_eight_batches_in_fixed_order():
    batches = [kit.vectors(step) for step in range(8)]
    model = mlp()
    return model, adam(model, 1e-3), loop(lambda step: batches[step % 8], steps=1200)


@case()
def cyclic_rate_that_is_zero_in_each_read_step():
    model = mlp()
    optimizer = sgd(model)
    before = lambda step, log: kit.set_rate(optimizer, 0.01 * min(step % 16, -step % 16))  # noqa: E731
    return model, optimizer, loop(steps=STEPS, before=before)


@case()
def encoder_trained_in_odd_steps():
    steps = []

    def forward(m, x):
        hidden = m.encoder(x)
        return m.head(hidden if steps[-1] % 2 else hidden.detach())

    model = Net(forward, encoder=mlp(widths=(16, 32, 32)), head=torch.nn.Linear(32, 4))
    return model, adam(model, 1e-3), loop(steps=STEPS, before=lambda step, log: steps.append(step))
