"""Replays a CUDA graph beside eager work and checks both. It is driven just as workers.cu is.

With "record" it also records a new graph every 150 ms. With "profiled" it uses torch.profiler at each pause,
and with "profiled-in-vain" it expects that to find CUPTI taken.
"""

import select
import socket
import sys
import time

import torch

torch.manual_seed(0)
layers = [layer for _ in range(6) for layer in (torch.nn.Linear(512, 512), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).cuda().requires_grad_(False)
inputs = torch.randn(8, 64, 512, device="cuda")
expected = [model(batch) for batch in inputs]
fed = inputs[0].clone()


def record():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, model(fed)


def step(index, graph, replayed):
    with torch.cuda.nvtx.range("replay"):
        fed.copy_(inputs[index])
        graph.replay()
    with torch.cuda.nvtx.range("eager"):
        eager = model(inputs[index])
    return all(torch.allclose(result, expected[index], atol=1e-5) for result in (replayed, eager))


def profiler_sees_kernels(recorded):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(0, *recorded)
    return any(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def main(address, *options):
    recorded = record()
    errors = not step(0, *recorded)
    control = socket.socket(socket.AF_UNIX)
    control.connect(address)
    while control.recv(1):
        began_ns, iterations, longest_ns = time.monotonic_ns(), 0, 0
        recorded_ns = began_ns
        while not select.select([control], [], [], 0)[0]:
            step_began_ns = time.monotonic_ns()
            if "record" in options and step_began_ns - recorded_ns > 150e6:
                recorded, recorded_ns = record(), time.monotonic_ns()
            errors += not step(iterations % len(inputs), *recorded)
            iterations, longest_ns = iterations + 1, max(longest_ns, time.monotonic_ns() - step_began_ns)
        if control.recv(1):
            took_ns = time.monotonic_ns() - began_ns
            errors += "profiled" in options and not profiler_sees_kernels(recorded)
            errors += "profiled-in-vain" in options and profiler_sees_kernels(recorded)
            control.sendall(f"{iterations} {took_ns} {longest_ns} {errors:d}\n".encode())
    return errors


sys.exit(main(*sys.argv[1:]) != 0)
