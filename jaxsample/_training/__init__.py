"""Reinforcement learning: rollouts in one program, and scores to train through."""
