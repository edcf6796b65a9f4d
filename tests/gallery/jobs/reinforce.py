"""REINFORCE on CartPole, which keeps each episode's log-probabilities with their graphs."""

import gymnasium as gym
import torch
from common import parse_arguments
from torch import nn
from torch.utils.tensorboard import SummaryWriter

args = parse_arguments(episodes=120, lr=3e-3, gamma=0.99)
env = gym.make("CartPole-v1", max_episode_steps=60)
env.reset(seed=args.seed)
policy = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), args.lr)

with SummaryWriter("out") as writer:
    for episode in range(args.episodes):
        state, _ = env.reset()
        log_probabilities = []
        is_over = False
        while not is_over:
            probabilities = policy(torch.from_numpy(state)[None])
            action = torch.multinomial(probabilities, 1).item()
            log_probabilities.append(probabilities[0, action].log())
            state, _, has_fallen, has_timed_out, _ = env.step(action)
            is_over = has_fallen or has_timed_out

        length = len(log_probabilities)  # each step's reward is 1
        returns = (args.gamma ** torch.arange(length)).cumsum(0).flip(0)
        loss = -(torch.stack(log_probabilities) * (returns - returns.mean()) / returns.std()).sum()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in policy.parameters()])
        optimizer.step()
        for tag, value in ("loss", loss), ("grad_norm", norm), ("lr", args.lr), ("reward", length):
            writer.add_scalar(tag, value, episode)
