"""Shows torch's cuDNN attention giving two gradients for one incoming gradient, in two layouts. It needs a GPU."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def main():
    q, k, v, upstream = torch.randn(4, 2, 4, 128, 64, dtype=torch.bfloat16, device="cuda")
    q.requires_grad_()
    layouts = (upstream, upstream.transpose(1, 2).contiguous().transpose(1, 2))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        first, second = (torch.autograd.grad(F.scaled_dot_product_attention(q, k, v), q, each)[0] for each in layouts)
    print(f"torch {torch.__version__}: the two gradients differ by {(first - second).norm() / first.norm():.0%}")


if __name__ == "__main__":
    main()
