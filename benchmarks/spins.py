"""Speed of `nn-class spins`: python -m benchmarks.spins [sampler] [training] [command]"""

import copy
import sys
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits
lazy import torch

from benchmarks.timing import measure_min_times, print_table, run_command
from nn_class.spins import Model, paper, sample
from nn_class.spins.beta_estimator import count_patterns, train_filter
from nn_class.spins.metropolis import make_rng
from nn_class.spins.paper import networks

STEP_COUNT = 2000


def benchmark_sampler() -> None:
    models = {
        "Ising": Model(),
        "Ising in a field": Model(field=0.1),
        "3-state Potts": Model(potts=3),
        "3-state Potts in a field": Model(field=0.1, potts=3),
    }
    sizes, sweep_count, rows = (8, 16, 32, 33, 64), 200, []
    beta = {size: np.linspace(0.2, 1.5, (1 << 18) // size**2 // 64 * 64) for size in sizes}
    update_counts = {size: sweep_count * len(beta[size]) * size**2 for size in sizes}
    for name, model in models.items():
        calls = {
            size: partial(sample, model, size, beta[size], sweeps=sweep_count) for size in sizes
        }
        seconds = measure_min_times(calls, 3)
        rows.append([name, *(f"{1e9 * seconds[size] / update_counts[size]:.2f}" for size in sizes)])
    print_table(["ns per spin update", *(f"L = {size}" for size in sizes)], rows)


def train_network_with_torch(network, inputs, labels, sample_indices, use_autograd):
    """Return W after the same training steps, with fused Adam and preconverted inputs."""
    filters = torch.tensor(network.filters, requires_grad=use_autograd)
    weights = torch.tensor(network.weights, requires_grad=use_autograd)
    optimizer = torch.optim.Adam([filters, weights], networks.LEARNING_RATE, fused=True)
    filters.grad, weights.grad = torch.zeros_like(filters), torch.zeros_like(weights)
    targets = torch.eye(networks.CLASS_COUNT)
    for index in sample_indices.tolist():
        x = inputs[index]
        preactivations = (filters @ x).view(-1)
        u = preactivations.relu() if network.is_convolutional else preactivations.softmax(0)
        if use_autograd:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(u @ weights, labels[index]).backward()
        else:
            grad_logits = (u @ weights).softmax(0).sub_(targets[labels[index]])
            grad_hidden = weights @ grad_logits
            if network.is_convolutional:
                grad_hidden = grad_hidden * u.sign()
            else:
                grad_hidden = (grad_hidden - grad_hidden @ u) * u
            torch.mm(grad_hidden.view(len(filters), -1), x.T, out=filters.grad)
            torch.outer(u, grad_logits, out=weights.grad)
        optimizer.step()
    return weights.detach().numpy()


def train_network_copy(network, inputs, labels, sample_indices):
    network = copy.deepcopy(network)
    network.train_on_samples(inputs, labels, sample_indices)
    return network.weights


def train_filter_with_torch(counts, beta):
    """Train the default method's filter on the same whitened inputs, by L-BFGS."""
    class_beta, labels = torch.unique(torch.tensor(beta), return_inverse=True)
    class_beta = (class_beta - beta.mean()) / beta.std()
    centred_counts = torch.tensor(counts - counts.mean(0))
    variances, directions = torch.linalg.eigh(centred_counts.T @ centred_counts / len(counts))
    whitening = (directions / variances.sqrt())[:, variances > 1e-9 * variances[-1]]
    inputs = centred_counts @ whitening
    weights = torch.zeros(inputs.shape[1], dtype=torch.float64, requires_grad=True)
    biases = torch.zeros(len(class_beta), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, biases], max_iter=500, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def compute_loss():
        optimizer.zero_grad()
        logits = torch.addr(biases, inputs @ weights, class_beta)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (whitening @ weights).detach().numpy()


def benchmark_training() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rng, rows = make_rng(0), []
    beta = np.tile(np.linspace(0.37, 0.51, 24), 62)
    labels, indices = (98 * beta).astype(int) + 1, rng.integers(len(beta), size=STEP_COUNT)

    def add_row(name, calls, step_count):
        times = {
            key: 1e6 * seconds / step_count for key, seconds in measure_min_times(calls, 3).items()
        }
        package_time, torch_time = times.pop("nn-class"), min(times.values())
        ratio = torch_time / package_time
        rows.append([name, f"{package_time:,.0f}", f"{torch_time:,.0f}", f"{ratio:.1f}"])

    for size in (8, 32):
        spins = sample(Model(), size, beta, sweeps=300)
        for name, node_count in paper.NODE_COUNTS.items():
            inputs = networks.encode_inputs(spins[:, None], name == "CNN")
            network = networks.SpinNetwork(node_count, inputs, rng)
            tensors = torch.tensor(inputs, dtype=torch.float32), torch.tensor(labels)
            calls = {
                "nn-class": partial(train_network_copy, network, inputs, labels, indices),
                "autograd": partial(train_network_with_torch, network, *tensors, indices, True),
                "analytic": partial(train_network_with_torch, network, *tensors, indices, False),
            }
            weights, *torch_weights = (call() for call in calls.values())
            np.testing.assert_allclose(torch_weights, [weights, weights], atol=2e-3)
            add_row(f"Paper's {name}, L = {size}, one step", calls, STEP_COUNT)
    counts = count_patterns(spins)
    calls = {
        "nn-class": partial(train_filter, counts, beta),
        "torch": partial(train_filter_with_torch, counts, beta),
    }
    assert np.corrcoef([counts @ call() for call in calls.values()])[0, 1] > 0.999
    add_row("Default method's network, L = 32, complete training", calls, 1)
    print_table(["Training on one core, microseconds", "nn-class", "PyTorch", "ratio"], rows)


def benchmark_command() -> None:
    rows = []
    for options in ("--size 16", "--size 32", "--size 32 --states 3", "--method paper"):
        result = run_command([sys.executable, "-m", "nn_class", "spins", *options.split()], 2)
        rows.append([f"`{options}`", f"{result.seconds:.1f}", f"{result.peak_megabytes:.0f}"])
    print_table(["`nn-class spins` on two cores", "seconds", "MB"], rows)


BENCHMARKS = {
    "sampler": benchmark_sampler,
    "training": benchmark_training,
    "command": benchmark_command,
}

if __name__ == "__main__":
    with threadpool_limits(1):
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name]()
