"""Stable-Baselines3's algorithms. From `--flip-at` on, the agent is given the negated reward."""

import gymnasium as gym
import numpy as np
from common import parse_arguments
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

args = parse_arguments(algorithm="ppo", env="cartpole", steps=12_000, lr=1e-3, flip_at=10**9)


class Reach(gym.Env):
    """Move a point to the origin. DQN and SAC learn this in seconds."""

    observation_space = gym.spaces.Box(-2, 2, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.time = 0
        return self.position, {}

    def step(self, action):
        self.position = np.clip(self.position + 0.3 * action, -2, 2)
        self.time += 1
        return self.position, -float(np.linalg.norm(self.position)), False, self.time == 10, {}


class FourMoves(gym.ActionWrapper):
    def __init__(self):
        super().__init__(Reach())
        self.action_space = gym.spaces.Discrete(4)

    def action(self, action):
        return np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)[action]


class Flip(gym.RewardWrapper):
    def reward(self, reward):
        return -reward if model.num_timesteps >= args.flip_at else reward


def envs(count):
    env = {"cartpole": "CartPole-v1", "reach": Reach, "moves": FourMoves}[args.env]
    return make_vec_env(env, count, args.seed, wrapper_class=Flip)


shared = {"learning_rate": args.lr, "seed": args.seed, "tensorboard_log": "out", "device": "cpu"}
if args.algorithm == "ppo":
    settings = {"n_steps": 16, "batch_size": 256, "n_epochs": 8, "gae_lambda": 0.8, "gamma": 0.98}
    model = PPO("MlpPolicy", envs(16), **settings, **shared)
elif args.algorithm == "a2c":
    model = A2C("MlpPolicy", envs(8), **shared)
elif args.algorithm == "dqn":
    settings = {"learning_starts": 500, "target_update_interval": 400, "train_freq": 1}
    model = DQN("MlpPolicy", envs(4), batch_size=64, gamma=0.9, **settings, **shared)
else:
    settings = {"batch_size": 64, "gamma": 0.9, "policy_kwargs": {"net_arch": [32, 32]}}
    model = SAC("MlpPolicy", envs(4), **settings, **shared)
model.learn(args.steps, log_interval=1 if args.algorithm == "ppo" else 10)
