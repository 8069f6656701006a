"""sb3-contrib's RecurrentPPO on tilestep. Trains one agent both ways, and compares the results and the times.

    pip install sb3-contrib
    python examples/recurrent_ppo.py [--steps N]

The policy steps its LSTM in a Python loop whenever an episode starts within a batch, to zero the state there.
`reset=` does that inside one call.
"""

import argparse
import time

import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.env_util import make_vec_env

import tilestep.torch


class FusedLstmPolicy(MlpLstmPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        tilestep.torch.accelerate(self)

    @staticmethod
    def _process_sequence(features, lstm_states, episode_starts, lstm):
        """The rows hold one sequence after another; the LSTM wants the steps first."""
        sequences = lstm_states[0].shape[1]
        x = features.unflatten(0, (sequences, -1)).transpose(0, 1)
        y, state = lstm(x, lstm_states, reset=episode_starts.reshape(sequences, -1).T)
        return y.transpose(0, 1).flatten(0, 1), state


def train(policy, steps, **options):
    """The trained weights, and the seconds that training took."""
    options = {"n_steps": 128, "batch_size": 256, "seed": 0, "device": "cpu"} | options
    agent = RecurrentPPO(policy, make_vec_env("CartPole-v1", 8, seed=0), **options)
    start = time.perf_counter()
    agent.learn(steps)
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4096)
    steps = parser.parse_args().steps
    train(FusedLstmPolicy, 1)  # compiles the kernels, if they are not cached yet
    (theirs, their_time), (ours, our_time) = train(MlpLstmPolicy, steps), train(FusedLstmPolicy, steps)
    print(f"torch.nn: {their_time:.1f} s; tilestep: {our_time:.1f} s, {their_time / our_time:.1f} times as fast")
    print(f"mean difference in the trained weights: {(ours - theirs).abs().mean():.1e}")


if __name__ == "__main__":
    main()
