"""Training steps as a PyTorch user writes them, with nothing of orchestrator's."""

import torch


def plain_step(
    workload, *, compiled=False, fused=None, clip=1.0, optimizer=torch.optim.AdamW, **options
):
    model = workload.model
    optimizer = optimizer(model.parameters(), fused=fused, **options)
    # Compiling the model alone would leave the loss's operators in eager.
    loss_of = torch.compile(workload.loss) if compiled else workload.loss

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return loss.detach()

    return step


def cuda_graph_step(workload, example):
    """Whole-network capture, as PyTorch's CUDA graph notes lay it out."""
    if not example[0].is_cuda:  # so that a benchmark can be tried out on a CPU
        return plain_step(workload, fused=True)
    eager = plain_step(workload, fused=True, capturable=True)
    static = [tensor.clone() for tensor in example]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            eager(static)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    workload.model.zero_grad()
    with torch.cuda.graph(graph):
        loss = eager(static)

    def step(batch, keep_alive=eager):
        for buffer, tensor in zip(static, batch, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return loss.clone()

    return step
