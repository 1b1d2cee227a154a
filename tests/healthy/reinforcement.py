"""Agents that make their own data, so that a jump in the loss is often the lesson itself."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.parts import adam, mlp
from tests.healthy.registry import Training, run

CELLS = 8
STATES = torch.eye(CELLS)


def corridor(cells, actions, prize):
    """Action 1 goes right and 0 left. Going right from the last cell wins the prize and ends the episode."""
    won = (cells == CELLS - 1) & (actions == 1)
    return (cells + 2 * actions - 1).clamp(0, CELLS - 1), prize * won, won


def draw(logits):
    return torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]


def log_chance(logits, actions):
    return -F.cross_entropy(logits, actions, reduction="none")


@run(steps=400, goal=0.1)
def reinforce_combination_lock():
    """Only one code in 256 pays, so the loss and the gradient are exactly zero until a lucky step."""
    model, code = nn.Embedding(4, 4), torch.randint(4, (4,))
    nn.init.zeros_(model.weight)

    def batch(step):
        tries = torch.multinomial(model.weight.detach().softmax(-1), 6, replacement=True)
        return tries, (tries == code[:, None]).all(0).float()

    def loss(batch):
        return -(model(torch.arange(4)).log_softmax(-1).gather(1, batch[0]).sum(0) * batch[1]).mean()

    def error():
        return 1 - model.weight.softmax(-1)[torch.arange(4), code].prod()

    return Training(model, adam(model, 0.05), batch, loss, error)


@run(steps=240, goal=0.1)
def ppo():
    """The loss hovers around zero, falls over eight passes on a rollout and jumps back with the next."""
    model = nn.ModuleDict({"policy": mlp(4, 16, 4, activation=nn.Tanh), "value": nn.Linear(4, 1)})
    rollout = []

    @torch.no_grad()
    def batch(step):
        if step % 8 == 0:
            states = torch.randn(128, 4)
            logits = model.policy(states)
            actions = draw(logits)
            rewards = states.gather(1, actions[:, None])[:, 0] - states.amax(1)
            advantages = rewards - model.value(states)[:, 0]
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            rollout[:] = states, actions, log_chance(logits, actions), advantages, rewards
        return [part[step % 2 :: 2] for part in rollout]

    def loss(batch):
        states, actions, old, advantages, rewards = batch
        ratio = (log_chance(model.policy(states), actions) - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        return 0.5 * F.mse_loss(model.value(states)[:, 0], rewards) - gain

    def error():
        states = torch.randn(1024, 4)
        return (states.amax(1) - (model.policy(states).softmax(-1) * states).sum(1)).mean()

    return Training(model, adam(model), batch, loss, error, clip=0.5)


@run(steps=400, goal=0.2)
def q_learning_with_target():
    """The loss falls to nearly nothing between copies to the target network, and leaps at each one."""
    online = mlp(CELLS, 32, 2)
    model = nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})

    def before_step(step):
        if step % 40 == 0:
            model.target.load_state_dict(online.state_dict())

    def loss(batch):
        cells, actions = batch
        following, rewards, won = corridor(cells, actions, 1.0)
        targets = rewards + 0.9 * model.target(STATES[following]).amax(1) * ~won
        return F.smooth_l1_loss(online(STATES[cells]).gather(1, actions[:, None])[:, 0], targets)

    def batch(step):
        return torch.randint(CELLS, (32,)), torch.randint(2, (32,))

    def error():
        return (online(STATES)[:, 1] - 0.9 ** torch.arange(CELLS - 1.0, -1, -1)).abs().max()

    return Training(model, adam(online), batch, loss, error, before_step=before_step)


@run(steps=600, goal=0.1)
def online_q_learning():
    """A table of zeros has no loss until the walk finds a prize of 100, which then spreads cell by cell."""
    model, cells = nn.Embedding(CELLS, 2), torch.zeros(2, dtype=torch.long)
    nn.init.zeros_(model.weight)

    def batch(step):
        start, actions = cells.clone(), draw(model(cells) / 20)
        following, rewards, won = corridor(start, actions, 100.0)
        cells.copy_(following * ~won)
        return start, actions, following, rewards, won

    def loss(batch):
        start, actions, following, rewards, won = batch
        targets = rewards + 0.9 * model(following).detach().amax(1) * ~won
        return F.mse_loss(model(start).gather(1, actions[:, None])[:, 0], targets)

    def error():
        return (model.weight[:, 1] / 100 - 0.9 ** torch.arange(CELLS - 1.0, -1, -1)).abs().max()

    return Training(model, torch.optim.SGD(model.parameters(), 0.5), batch, loss, error)


@run(steps=400, goal=0.1)
def td_values_grow():
    """With no target network and random endings, the loss rises as the values grow to their true 50."""
    model = nn.Linear(CELLS, 1, bias=False)

    def batch(step):
        return torch.randint(CELLS, (128,)), torch.randint(CELLS, (128,)), torch.rand(128, 1) > 0.02

    def loss(batch):
        cells, following, goes_on = batch
        return F.mse_loss(model(STATES[cells]), 1 + model(STATES[following]).detach() * goes_on)

    def error():
        return (model(STATES).mean() / 50 - 1).abs()

    return Training(model, torch.optim.SGD(model.parameters(), 2.0), batch, loss, error)


@run(steps=300, goal=0.1)
def group_relative_policy():
    """Centred rewards make the loss zero up to rounding at every step, while the gradient comes and goes."""
    model, answers = nn.Embedding(4, 12), torch.randint(12, (4,))

    def batch(step):
        prompts = torch.randint(4, (1,)).repeat(8)
        actions = draw(model(prompts))
        rewards = (actions == answers[prompts]).float()
        return prompts, actions, (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    def loss(batch):
        chances = log_chance(model(batch[0]), batch[1])
        return -((chances - chances.detach()).exp() * batch[2]).mean()

    def error():
        return 1 - model.weight.softmax(-1)[torch.arange(4), answers].mean()

    return Training(model, adam(model, 0.1), batch, loss, error)
