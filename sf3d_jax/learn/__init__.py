"""Reinforcement learning: the environment, its world generators and rewards, and PPO."""
